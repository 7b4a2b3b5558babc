defaults:
  - schema

name: lora8bit
r: 16
alpha: 32
dropout: 0
