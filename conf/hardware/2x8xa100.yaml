defaults:
  - schema

name: 2x8xa100
device: cuda
nodes: 2
processes: 8
gpu: "A100"
memory_gib: 80
dtypes: [bf16, fp16, fp32]
cpus: 32
host_memory_gib: 256
