name: CI

on:
  push:
    branches: [main]
  pull_request:
  # Only by hand, so that a stranger's pull request never runs on a self-hosted machine.
  workflow_dispatch:
    inputs:
      rows:
        type: choice
        options: [hardware, hosted]

permissions:
  contents: read

jobs:
  matrix:
    runs-on: ubuntu-24.04
    outputs:
      jobs: ${{ steps.read.outputs.jobs }}
    steps:
      - uses: actions/checkout@v4
      - id: read
        env:
          ROWS: ${{ inputs.rows || 'hosted' }}
        run: echo "jobs=$(ci/run --jobs "$ROWS")" >> "$GITHUB_OUTPUT"

  row:
    needs: matrix
    name: ${{ matrix.row }}
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.matrix.outputs.jobs) }}
    runs-on: ${{ matrix.labels }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - if: ${{ !contains(matrix.labels, 'self-hosted') }}
        uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: ci/run ${{ matrix.row }}
