defaults:
  - schema

name: prompt_tuning
virtual_tokens: 16
