defaults:
  - schema

path: openai/gpt-oss-20b
