name: Release

on:
  push:
    tags: ["v*"]

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        # The oldest runners, since a wheel needs the glibc that it was built on.
        runner: [ubuntu-22.04, ubuntu-22.04-arm]
        torch: ["2.10", "2.11", "2.12", "2.13", "2.14", "2.15", "2.16"]
    runs-on: ${{ matrix.runner }}
    env:
      CXX: g++-12
      CUDAHOSTCXX: g++-12
      CMAKE_ARGS: -DRLGUARD_CUDA=ON
      TORCH_CUDA_ARCH_LIST: 8.0;9.0;10.0;12.0+PTX
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Build
        run: |
          source .ci/setup.sh
          need_nvcc
          ./run wheel ${{ matrix.torch }}
      - name: Install and check in a fresh environment
        run: |
          python -m venv "$RUNNER_TEMP/fresh"
          "$RUNNER_TEMP/fresh/bin/pip" install dist/*.whl
          "$RUNNER_TEMP/fresh/bin/python" -m rlguard check
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}-torch${{ matrix.torch }}
          path: dist/*

  publish:
    needs: wheel
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
