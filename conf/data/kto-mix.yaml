defaults:
  - schema

# Labelled chat completions, for kto and sft.
path: trl-lib/kto-mix-14k
split: train
eval_split: test
# Some of its chats have many turns. Those over data.max_length are dropped and counted, however many they are.
overlong: drop
