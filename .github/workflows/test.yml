name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest]
        python: ["3.11", "3.14"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          # One test runs the first release on a store.
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Give the runner's user a systemd manager, for cgroups
        if: runner.os == 'Linux'
        run: sudo loginctl enable-linger "$USER"
      - run: make lint
        if: runner.os == 'Linux' && matrix.python == '3.11'
      - run: make demo
      - run: make test test-large
