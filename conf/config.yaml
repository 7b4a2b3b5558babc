defaults:
  - schema
  - _self_
  - model: smollm2-135m
  - adapter: lora
  - rl_method: dpo
  - hardware: auto
  - data: demo
  - engine: packed
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  output_subdir: null
  job:
    name: espalier
  run:
    dir: auto  # output_dir, or a new folder under outputs/
  sweep:
    dir: auto  # output_dir, or a new folder under outputs/
    subdir: auto  # named by what varies
