defaults:
  - schema

path: openai/gpt-oss-120b
