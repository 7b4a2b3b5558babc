defaults:
  - schema

name: 2xcpu
device: cpu
processes: 2
dtypes: [fp32]
