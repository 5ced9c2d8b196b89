# The full research environment, for Linux with NVIDIA GPUs. From the repository root:
#   conda env create -f environment.yml && conda activate esopt
name: esopt
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - pip
  - pip:
      - torch==2.14.0
      - transformers==5.27.1
      - vllm==0.36.0
      - trl==1.21.1
      - hydra-core==1.3.8
      - omegaconf==2.3.1
      - pandas==3.1.2
      - matplotlib==3.11.2
      - pytest==9.2.0
      - -e .[experiments,ray,slurm,tensorboard]
