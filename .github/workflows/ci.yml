name: Tests and site

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.14"]
    # .ci/run installs Debian's packages, and Ubuntu's Chromium is a snap.
    container:
      image: python:${{ matrix.python }}-bookworm
      options: --init --shm-size=2g
    env:
      # The runner has no GPU, and too little disk for two CUDA builds of torch.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run
      - if: matrix.python == '3.11'
        uses: actions/upload-pages-artifact@v3
        with:
          path: _docs

  publish:
    if: github.event_name == 'push'
    needs: test
    runs-on: ubuntu-24.04
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    steps:
      - id: pages
        uses: actions/deploy-pages@v4
