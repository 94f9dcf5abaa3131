name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    name: Lint, types and tests, with the Metal emulator
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: bash .ci/run

  installation:
    name: Install from a wheel and from a git URL
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.10"
      - run: scripts/check-installation

  # The two macOS jobs have never run. macos-26 is Apple silicon, with a virtual GPU.
  metal-compiler:
    name: Compile every kernel with Apple's compiler
    runs-on: macos-26
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Fetch the compiler, which Xcode 26 ships separately
        run: xcrun -sdk macosx metal --version || xcodebuild -downloadComponent MetalToolchain
      - run: scripts/install
      - run: .venv/bin/python -m scripts.compile_metal --std metal3.1 --std metal3.2 --std metal4.0 metal-sources
      - name: Keep the sources that the errors refer to
        if: ${{ failure() }}
        uses: actions/upload-artifact@v4
        with:
          name: metal-sources
          path: metal-sources

  metal-gpu:
    name: Run the kernels and the tests on Metal
    runs-on: macos-26
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: scripts/install
      - run: .venv/bin/mlxpool check
      - if: ${{ !cancelled() }}
        run: scripts/test -q
