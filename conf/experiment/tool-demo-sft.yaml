# @package _global_
# The first half of experiment=tool-demo: shows a tiny model how a tool is called. Run examples/tools/stock.py first.
defaults:
  - override /rl_method: sft
  - override /adapter: none

output_dir: outputs/tool-demo/sft

model:
  path: outputs/tool-demo/model
  chat_template: chatml

data:
  path: outputs/tool-demo/demonstrations.jsonl

train:
  batch_size: 32
  max_steps: 300
  lr: 4.0e-3
  warmup: 20
