# @package _global_
# Teaches the default model to answer the demo's questions in one short sentence. Minutes on two CPU cores.
defaults:
  - override /rl_method: grpo

rl_method:
  rewards: ["length:10", 'regex:^[^.\n]+\.$']
  max_completion_length: 32
  num_generations_eval: 4

train:
  batch_size: 4
  max_steps: 20
  lr: 2.0e-4
