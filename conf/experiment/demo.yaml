# @package _global_
# What `make run` trains: a few minutes on two CPU cores.
defaults:
  - override /rl_method: kto
  - override /adapter: qlora

train:
  epochs: 1
