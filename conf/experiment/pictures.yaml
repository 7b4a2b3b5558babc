# @package _global_
# Teaches SmolVLM-256M to sort parts by their pictures.
# First run `espalier examples` and `python examples/pictures.py write outputs/pictures`.
defaults:
  - override /model: smolvlm-256m
  - override /rl_method: sft

data:
  path: outputs/pictures/parts.jsonl
  max_pixels: 262144  # one tile of 512 x 512, where the processor would make 17
  eval_fraction: 0.2

train:
  batch_size: 4
  epochs: 3
  lr: 1.0e-3

retain:
  weight: 0.1  # without it, this rate makes the model forget how to answer anything else
