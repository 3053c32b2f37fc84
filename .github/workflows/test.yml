name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        # The versions in constraints.txt; those in constraints-lowest.txt; the published LN-free weights.
        target: [test, test-lowest, test-published]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Keep the checkpoints that the known answers are measured on
        uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: checkpoints-${{ matrix.target }}-${{ hashFiles('tests/support/gpt2-expected.json') }}
      - name: Install TeX, for the test that compiles the LaTeX tables
        run: sudo apt-get update -qq && sudo apt-get install -y -qq --no-install-recommends texlive-latex-recommended
      - run: make ${{ matrix.target }}
