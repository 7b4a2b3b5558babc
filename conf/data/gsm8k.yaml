defaults:
  - schema

# Questions with worked answers, for sft and the methods that sample.
path: openai/gsm8k
config: main
split: train
eval_split: test
