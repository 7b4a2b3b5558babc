# @package _global_
defaults:
  - override /model: llama3.2-1b
  - override /rl_method: kto
  - override /adapter: qlora

train:
  batch_size: 32
  warmup: 0.1
  gradient_checkpointing: true
