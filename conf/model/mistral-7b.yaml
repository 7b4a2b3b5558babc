defaults:
  - schema

path: mistralai/Mistral-7B-Instruct-v0.3
