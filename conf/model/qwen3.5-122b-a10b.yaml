defaults:
  - schema

path: Qwen/Qwen3.5-122B-A10B
