name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: bash .ci/run

  mac:
    # Only Xcode 27 has Core AI. This runner has 3 cores, 7 GB, no Neural Engine, and a virtual GPU without bfloat16.
    runs-on: xcode-27
    timeout-minutes: 150
    env:
      PYTEST_ADDOPTS: --virtual-gpu
      PYTEST_XDIST_AUTO_NUM_WORKERS: 1 # A worker takes several GB,
      CMAKE_BUILD_PARALLEL_LEVEL: 2 # and a compiler over one.
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: xcodebuild -downloadComponent MetalToolchain
      - name: Python's tests, on the wheel's own Core AI runtime
        run: make test
        env:
          USE_LOCAL_COREAI: 1 # They load bundles of a stand-in compiler, which the system's runtime must not get.
      - name: The Swift package, which fails unless the Core AI driver was compiled
        if: ${{ !cancelled() }}
        run: make test-swift
      - name: Apple's compiler and the system's Core AI runtime
        if: ${{ !cancelled() }}
        run: .venv/bin/pytest -rs -m apple
