defaults:
  - schema

path: Qwen/Qwen3.5-2B
