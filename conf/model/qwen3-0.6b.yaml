defaults:
  - schema

path: Qwen/Qwen3-0.6B
