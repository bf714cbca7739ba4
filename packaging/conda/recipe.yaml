# rattler-build build --recipe packaging/conda --channel conda-forge
context:
  cpu_targets: ${{ env.get("RLGUARD_CPU_TARGETS", default="sse4;avx2;avx512") }}

package:
  name: rlguard
  version: 0.1.0

source:
  path: ../..

build:
  script:
    env:
      SKBUILD_CMAKE_DEFINE: RLGUARD_CUDA=OFF
    content:
      - export CMAKE_ARGS="$CMAKE_ARGS -DRLGUARD_CPU_TARGETS=${{ cpu_targets }}"
      - $PYTHON -m pip install . --verbose --no-deps --no-build-isolation

requirements:
  build:
    - ${{ compiler("cxx") }}
    - cmake
    - ninja
  host: [python 3.12.*, pip, scikit-build-core, pytorch-cpu, pytorch, libtorch, libhwy, fmt]
  run: [python, pytorch]
  ignore_run_exports:
    from_package: [libhwy, fmt] # Only their headers are used.

tests:
  - script: python -m rlguard check

about:
  license: Apache-2.0
  license_file: LICENSE
  summary: Keeps NaN and finite garbage out of RL training, and says where they came from
