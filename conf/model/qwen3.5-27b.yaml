defaults:
  - schema

path: Qwen/Qwen3.5-27B
