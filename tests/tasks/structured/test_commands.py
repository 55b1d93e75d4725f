"""`--schema`, and reasoning on standard error."""

import json

import jsonschema
import pytest

from ...tools import conftest
from .schemas import SCHEMAS

QUESTION = [{"role": "user", "content": "Well?"}]
cli = conftest.cli


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_generate_prints_json_that_satisfies_a_schema_file(cli, speaker, tmp_path, encoding):
    schema, path = {"prefixItems": [SCHEMAS["non-ASCII"], {"const": "\x7f\x9b"}], "minItems": 2}, tmp_path / "a b.json"
    path.write_text(json.dumps(schema, indent=1, ensure_ascii=False), encoding=encoding, newline="\r\n")
    line = "generate", speaker("llama").model.path, "-p", "Well?", "--schema", path
    printed = json.loads(cli(*line, status=0).out)
    jsonschema.validate(printed, schema)
    assert cli(*line, "--json", status=0).data["parsed"] == printed


@pytest.mark.parametrize(("text", "message"), [(None, "cannot be read"), ("{", "is not JSON"), ("null", "JSON Schema")])
def test_a_bad_schema_file_is_named(cli, speaker, tmp_path, text, message):
    if text:
        (tmp_path / "s.json").write_text(text)
    failed = cli("chat", speaker("llama").model.path, "--schema", tmp_path / "s.json", status=2)
    assert "s.json" in failed.err and message in failed.err


def test_reasoning_goes_to_standard_error(cli, speaker, monkeypatch):
    model = speaker().saying("<think>Let me see.</think>\n\nYes.", QUESTION)
    monkeypatch.setattr("pomona.tools.cli.app._load", lambda *_: model)
    printed = cli("generate", model.path, "-p", "Well?", status=0)
    assert printed.out == "Yes.\n" and printed.err.startswith("Let me see.\n")
