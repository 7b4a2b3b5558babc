defaults:
  - schema

name: lora
r: 16
alpha: 32
dropout: 0
