name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt && rustup default 1.95
      # The emulators make their sandboxes with bubblewrap, which Ubuntu's AppArmor forbids by default.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run

  macos:
    runs-on: macos-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      # The oldest Rust that the crates promise to build with.
      - run: rustup toolchain install 1.89 --profile minimal && rustup default 1.89
      - run: cargo test --locked --package sandfan-worktree
      - run: cargo run --locked --package sandfan-cli -- run examples/plans/demo.toml
