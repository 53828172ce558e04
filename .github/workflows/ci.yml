name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    container:
      # .ci/run needs Debian 12, and the right to make network namespaces.
      image: rust:1.95-bookworm
      options: --privileged --shm-size=2g
    steps:
      - uses: actions/checkout@v4
        with:
          # `cargo xtask released` reads the last release from git history.
          fetch-depth: 0
      # The checkout belongs to another user than the container's, so git would refuse to read it.
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: mamba-org/setup-micromamba@v2
      - run: apt-get update && apt-get install --yes python3-pip python3-venv
      - run: rustup component add clippy rustfmt
      - run: .ci/run
