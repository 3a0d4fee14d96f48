# conda env create --file envs/benchmill-tensorrt.yaml
# TensorRT downloads about 4 GB from NVIDIA while it installs.
name: benchmill
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - cxx-compiler  # For torch.compile.
  - pip:
      - --constraint constraints-cu13.txt
      - --editable ..[tensorrt-cu13]
