"""Stands in for `xcrun coreai-build`, by Apple's documented command line. STAND_IN_XCRUN picks how it misbehaves.

The bundle for the architecture "h13g" holds the real compiled program, so that it loads. No other one does.
"""

import argparse
import json
import os
import signal
import sys
import time
from pathlib import Path

ARCHITECTURES = {"macOS": ["h13g", "h16c"], "iOS": ["h18p"]}
mood = os.environ.get("STAND_IN_XCRUN", "")

if sys.argv[1:] == ["coreai-build", "--version"]:
    sys.exit(print("coreai-build", 2 if mood == "upgraded" else 1))
if sys.argv[1:3] == ["swift", "-e"] and mood != "no swift":
    sys.exit(print("h13g"))
if sys.argv[1:3] != ["coreai-build", "compile"]:
    sys.exit(f"xcrun: error: cannot run {sys.argv[1:]}")

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("model", type=Path)
parser.add_argument("--output", type=Path, required=True)
parser.add_argument("--platform", required=True, choices=["iOS", "macOS", "watchOS", "visionOS", "tvOS"])
parser.add_argument("--min-deployment-version", required=True)
parser.add_argument("--preferred-compute", required=True, choices=["gpu", "neural-engine", "none"])
parser.add_argument("--architecture", action="append")
parser.add_argument("--expect-frequent-reshapes", action="store_true")
given = parser.parse_args(sys.argv[3:])
with Path(os.environ["STAND_IN_LOG"]).open("a") as log:
    print(json.dumps(vars(given), default=str), file=log)

if mood == "no toolchain":
    sys.exit("error: cannot execute tool 'metal' due to missing Metal Toolchain")
for name in ARCHITECTURES[given.platform]:
    if name not in (given.architecture or [name]):
        continue
    bundle = given.output / f"{given.model.stem}.{name}.aimodelc"
    (bundle / "regions").mkdir(parents=True)
    (bundle / "regions" / "weights").write_bytes(name.encode() + (given.model / "main.mlirb").read_bytes())
    if given.preferred_compute == "neural-engine" and mood != "gpu only":
        (bundle / "regions" / "main_ANE_region_0.mlir.bc").write_text(name)
    if mood == "fails":
        sys.exit("noise\n" * 100_000 + "error: the last line")
    if mood == "killed":
        os.kill(os.getpid(), signal.SIGTERM)
    if mood == "ctrl-c":
        os.kill(int(os.environ["STAND_IN_CALLER"]), signal.SIGINT)
        time.sleep(60)
    if name == "h13g":
        from coreai.authoring import AIModelAsset

        AIModelAsset.load(given.model)._write_odix(bundle)
