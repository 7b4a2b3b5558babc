defaults:
  - schema

path: Qwen/Qwen2.5-7B-Instruct
