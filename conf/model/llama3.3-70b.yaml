defaults:
  - schema

path: meta-llama/Llama-3.3-70B-Instruct
