defaults:
  - schema

name: gptq_lora
r: 16
alpha: 32
dropout: 0
