defaults:
  - schema

path: meta-llama/Llama-3.1-8B-Instruct
