defaults:
  - schema

name: 1xa100
device: cuda
nodes: 1
processes: 1
gpu: "A100"
memory_gib: 80
dtypes: [bf16, fp16, fp32]
cpus: 8
host_memory_gib: 64
