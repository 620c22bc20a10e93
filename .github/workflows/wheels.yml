# Builds the packages and keeps them as artifacts. It publishes nothing.
name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install build "cibuildwheel>=3,<4"
      - run: python -m build --sdist --outdir wheelhouse
      - run: python -m cibuildwheel --output-dir wheelhouse # configured in pyproject.toml
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: wheelhouse/
          if-no-files-found: error
