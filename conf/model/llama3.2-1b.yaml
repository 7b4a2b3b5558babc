defaults:
  - schema

path: meta-llama/Llama-3.2-1B-Instruct
