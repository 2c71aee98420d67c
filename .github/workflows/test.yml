name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tox:
    name: ${{ matrix.environment }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        environment:
          - lint
          - py310-core
          - py311-core
          - py312-core
          - py313-core
          - torch-oldest
          - torch-newest
          - keras3
          - tfkeras
          - spark35
          - spark4
          - zero
          - horovod
          - all
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.10
            3.12
            3.13
            3.11
      - uses: actions/setup-java@v4
        with:
          distribution: temurin
          java-version: 17
      - run: sudo apt-get update && sudo apt-get install -y dataset-fashion-mnist openssh-server
      - run: pip install tox
      # As root, since the tests of several hosts make network namespaces.
      - run: sudo --preserve-env env "PATH=$PATH" tox -e ${{ matrix.environment }}
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
