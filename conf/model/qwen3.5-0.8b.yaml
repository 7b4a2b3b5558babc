defaults:
  - schema

path: Qwen/Qwen3.5-0.8B
