defaults:
  - schema

name: dora
r: 16
alpha: 32
dropout: 0
