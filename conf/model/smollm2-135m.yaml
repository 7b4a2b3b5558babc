defaults:
  - schema

path: HuggingFaceTB/SmolLM2-135M-Instruct
