# @package _global_
defaults:
  - override /model: qwen2.5-7b
  - override /rl_method: dpo
  - override /adapter: qlora

train:
  batch_size: 32
  warmup: 0.1
  gradient_checkpointing: true
