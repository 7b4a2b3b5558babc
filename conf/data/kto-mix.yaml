defaults:
  - schema

# Labelled chat completions, for kto and sft.
path: trl-lib/kto-mix-14k
split: train
eval_split: test
