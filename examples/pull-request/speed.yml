on: pull_request
jobs:
  speed:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with: {ref: "${{ github.base_ref }}", path: base}
      - uses: actions/checkout@v4
        with: {path: new}
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - run: pip install -r new/requirements.txt  # with benchmill in it
      - run: benchmill ab base/bench.yaml new/bench.yaml --markdown ab.md
      - if: always()
        run: cat ab.md >> "$GITHUB_STEP_SUMMARY"
