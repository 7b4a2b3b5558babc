defaults:
  - schema

path: Qwen/Qwen3.5-35B-A3B
