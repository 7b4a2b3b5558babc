defaults:
  - schema

name: qlora
r: 16
alpha: 32
dropout: 0
double_quant: false
