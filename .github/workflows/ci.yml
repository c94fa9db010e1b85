name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    env:
      GSM8K_DIR: ${{ github.workspace }}/gsm8k/grade_school_math/data
      KUBERAY_CRDS_DIR: ${{ github.workspace }}/crds
      PYTEST_ADDOPTS: --deselect tests/services/doctor/test_logs.py::test_real_open_r1_log  # its log is not public
    steps:
      - name: Make room for torch and its CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: actions/checkout@v4
        with: {path: groupwise}
      - uses: actions/checkout@v4
        with: {repository: openai/grade-school-math, ref: 3101c7d5072418e28b9008a6636bde82a006892c, path: gsm8k}
      - uses: actions/checkout@v4
        with: {repository: ray-project/kuberay, ref: v1.7.0, path: kuberay, sparse-checkout: ray-operator/config/crd/bases}
      - run: mkdir crds && cp kuberay/ray-operator/config/crd/bases/ray.io_ray{clusters,jobs}.yaml crds
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - uses: mamba-org/setup-micromamba@v2
      - run: sudo --preserve-env env "PATH=$PATH" groupwise/.ci/run  # network namespaces need root
