# Tests every change, and publishes the book from main.
# Publishing needs Settings > Pages > Source to be "GitHub Actions".
name: Test and publish

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
          cache: pip
          cache-dependency-path: requirements.txt
      # PyPI's torch brings several GB of CUDA. The CPU build meets the same pin, so make keeps it.
      - name: Install PyTorch for the CPU
        run: |
          python -m venv .venv
          .venv/bin/python -m pip install --no-deps \
            --index-url https://download.pytorch.org/whl/cpu "$(grep '^torch==' requirements.txt)"
      - run: make test
      - run: make test-marking
      - run: make test-speculators
      - run: make test-package
      - run: make book
      - uses: actions/upload-pages-artifact@v4
        with:
          path: _build/html

  other-systems:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
          cache: pip
          cache-dependency-path: requirements.txt
      - run: python -m pip install -r requirements.txt -e .
      - run: python -m pytest -q -n 2
        env:
          HF_HUB_OFFLINE: "1"
          OMP_NUM_THREADS: "1"

  publish:
    if: github.event_name != 'pull_request' && github.ref == 'refs/heads/main'
    needs: test
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    steps:
      - id: pages
        uses: actions/deploy-pages@v4
