defaults:
  - schema

# Web text, for pretrain. A stream needs train.max_steps.
path: allenai/c4
config: en
split: train
eval_split: validation
streaming: true
