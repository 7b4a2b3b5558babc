defaults:
  - schema

name: cpu
device: cpu
processes: 1
dtypes: [fp32]
