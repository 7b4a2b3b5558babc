# @package _global_
defaults:
  - override /model: qwen2.5-0.5b
  - override /rl_method: dpo
  - override /adapter: lora

train:
  batch_size: 32
  warmup: 0.1
  gradient_checkpointing: false
