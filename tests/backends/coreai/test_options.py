"""Options are checked when they are made, and survive the trip as a compile spec."""

import pytest

from pomona import AOTCompileConfig, CoreAIPartitioner, PomonaError
from pomona.compile_specs.options import AssetOptions, CoreAIOptions


def test_letter_case_does_not_matter():
    assert AOTCompileConfig("IOS", "Neural_Engine", "H18P") == AOTCompileConfig("iOS", "neural-engine", ["h18p"])


@pytest.mark.parametrize("version", [27, "27", "27.0", None])
def test_spellings_of_a_version_are_equal(version):
    assert CoreAIPartitioner(min_deployment_version=version).options.min_deployment_version == "27.0"


def test_options_survive_a_compile_spec():
    options = CoreAIOptions(
        AssetOptions(True, AOTCompileConfig("tvOS", "gpu", ["h1"], True, False), "28.1"), {"s": [2]}
    )
    assert CoreAIOptions.from_bytes(options.to_bytes()) == options


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (AOTCompileConfig, {"platform": "android"}, "iOS, macOS, watchOS, visionOS, tvOS"),
        (AOTCompileConfig, {"preferred_compute": "cpu"}, "gpu, neural-engine, none"),
        (AOTCompileConfig, {"architectures": ["--output"]}, "h13g"),
        (AOTCompileConfig, {"architectures": []}, "None for all"),
        (AOTCompileConfig, {"keep_portable": "no"}, "True or False"),
        (CoreAIPartitioner, {"min_deployment_version": "26.4"}, "Core ML"),
        (CoreAIPartitioner, {"min_deployment_version": "latest"}, '"27.0"'),
        (CoreAIPartitioner, {"aot_compile_config": {"platform": "iOS"}}, "AOTCompileConfig"),
        (CoreAIPartitioner, {"uses_sidecar": "folder"}, "True or False"),
        (CoreAIPartitioner, {"input_enumerations": {1: [4]}}, "one entry for each input"),
        (CoreAIPartitioner, {"input_enumerations": [{1: [4.5]}]}, "one entry for each input"),
        (CoreAIPartitioner, {"input_enumerations": [{1: []}]}, "one or more"),
    ],
)
def test_a_bad_option_fails_in_the_constructor(make, options, message):
    with pytest.raises(PomonaError, match=message):
        make(**options)
