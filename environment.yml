# conda env create -f environment.yml && conda activate banditlib && ./run_all.sh
name: banditlib
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.15
  - pip
  # From PyPI, since conda-forge has no PyTorch for this Python yet.
  - pip:
      - --editable .[test]
