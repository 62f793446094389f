name: Release
on:
  push:
    tags: ["v*"]
  workflow_dispatch:
permissions:
  contents: read
jobs:
  tarball:
    runs-on: ubuntu-22.04 # The oldest glibc on offer, so that the binary runs on more systems.
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - run: tools/release
      - uses: actions/upload-artifact@v4
        with:
          name: tidemark
          path: target/dist/*.tar.gz*
          if-no-files-found: error
