defaults:
  - schema

name: 8xa100
device: cuda
nodes: 1
processes: 8
gpu: "A100"
memory_gib: 80
dtypes: [bf16, fp16, fp32]
cpus: 32
host_memory_gib: 256
