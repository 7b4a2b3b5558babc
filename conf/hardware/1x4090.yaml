defaults:
  - schema

name: 1x4090
device: cuda
nodes: 1
processes: 1
gpu: "4090"
memory_gib: 24
dtypes: [bf16, fp16, fp32]
cpus: 4
host_memory_gib: 24
