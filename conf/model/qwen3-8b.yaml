defaults:
  - schema

path: Qwen/Qwen3-8B
