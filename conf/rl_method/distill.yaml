defaults:
  - distill_schema

lr_adapter: 1.0e-4
lr_full: 1.0e-6
teacher: null  # a hub id, a model's folder or a run
beta: 1.0  # 0: forward KL. 1: reverse KL
max_completion_length: 512
temperature: 1.0
top_p: 1.0
num_generations: 1
