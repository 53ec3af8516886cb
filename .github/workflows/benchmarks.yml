name: Benchmarks

on:
  pull_request:
    paths: ["src/**", "benchmarks/**"]

permissions:
  contents: read
  pull-requests: write

concurrency:
  group: benchmarks-${{ github.ref }}
  cancel-in-progress: true

jobs:
  compare:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make bench-compare BASE=${{ github.event.pull_request.base.sha }}
      - run: cat benchmarks/out/compare.md >> "$GITHUB_STEP_SUMMARY"
      # A fork's token cannot comment, so its results are in the job's summary alone.
      - if: github.event.pull_request.head.repo.full_name == github.repository
        run: gh pr comment ${{ github.event.number }} --body-file benchmarks/out/compare.md --edit-last --create-if-none
        env:
          GH_TOKEN: ${{ github.token }}
