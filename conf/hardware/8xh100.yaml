defaults:
  - schema

name: 8xh100
device: cuda
nodes: 1
processes: 8
gpu: "H100"
memory_gib: 80
dtypes: [bf16, fp16, fp32]
cpus: 32
host_memory_gib: 256
