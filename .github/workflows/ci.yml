name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - name: Make room for torch's CUDA build
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: make test

  wheel:
    strategy:
      matrix:
        # The oldest runners, since a wheel needs the glibc that it was built with.
        runner: [ubuntu-22.04, ubuntu-22.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: make dist
      - run: pip install --no-deps dist/shardline-*manylinux*.whl && shardline --version
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.runner }}
          path: dist/*.whl

  image:
    strategy:
      matrix:
        target: [cpu, cuda]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - name: Make room for torch's CUDA build
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: docker build --target ${{ matrix.target }} --tag shardline .
      - name: Answer a request on two shards, and stop cleanly
        run: |
          docker run --detach --name server --read-only --cap-drop ALL --publish 127.0.0.1:3000:80 shardline \
            --model-id HuggingFaceTB/SmolLM2-135M-Instruct --num-shard 2
          curl --fail --retry 100 --retry-delay 3 --retry-all-errors --retry-max-time 600 \
            --json '{"inputs": "Once upon a time"}' http://127.0.0.1:3000/generate
          docker stop server
          test "$(docker wait server)" = 0
      - if: failure()
        run: docker logs server

  release:
    if: startsWith(github.ref, 'refs/tags/')
    needs: [test, wheel, image]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --generate-notes dist/*.whl
        env:
          GH_TOKEN: ${{ github.token }}
