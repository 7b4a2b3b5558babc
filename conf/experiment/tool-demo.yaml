# @package _global_
# Teaches the model of experiment=tool-demo-sft to look an answer up, where it would rather guess.
defaults:
  - override /rl_method: grpo
  - override /adapter: none

model:
  path: outputs/tool-demo/sft/final

data:
  path: outputs/tool-demo/questions.jsonl
  eval_path: outputs/tool-demo/held_out.jsonl

rl_method:
  tools: ["examples/tools/stock.py:count_parts"]
  rewards: [final_number]
  max_turns: 2
  max_completion_length: 40

train:
  batch_size: 8
  max_steps: 40
  lr: 5.0e-4
