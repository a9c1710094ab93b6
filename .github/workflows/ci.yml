# Tests each change, builds the wheels, and runs each wheel on its own system. A tag such as v0.2.0
# also publishes them, which needs this workflow to be a trusted publisher on PyPI.
# `make lint-workflow` checks this file. It has never run on GitHub.
name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  test:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: bash .ci/run
        env:
          PIP_NO_CACHE_DIR: "1" # the runner's disk is small for two copies of torch's CUDA build

  build:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: make lint-workflow dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist-linux-and-windows
          path: dist

  build-for-macos:
    runs-on: macos-15
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.10"
      - run: pip install build && python -m build --wheel
        env:
          FASTRNN_REQUIRE_EXTENSION: "1"
          MACOSX_DEPLOYMENT_TARGET: "11.0"
          _PYTHON_HOST_PLATFORM: macosx-11.0-arm64 # this Python would tag the wheel as universal
      - uses: actions/upload-artifact@v4
        with:
          name: dist-macos
          path: dist

  test-wheels:
    needs: [build, build-for-macos]
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.13"]
        tag: [manylinux_2_17_x86_64, manylinux_2_17_aarch64, win_amd64, macosx_11_0_arm64]
        include:
          - { tag: manylinux_2_17_x86_64, runner: ubuntu-24.04 }
          - { tag: manylinux_2_17_aarch64, runner: ubuntu-24.04-arm }
          - { tag: win_amd64, runner: windows-2025 }
          - { tag: macosx_11_0_arm64, runner: macos-15 }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - run: pip install --no-cache-dir pytest "$(echo dist/*-${{ matrix.tag }}.whl)[skrl,onnx]"
      - run: python tests/wheels/installed.py

  publish:
    if: github.ref_type == 'tag'
    needs: [test, test-wheels]
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - name: Check that the tag is the package's version
        run: ls "dist/fastrnn-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: pypa/gh-action-pypi-publish@release/v1
