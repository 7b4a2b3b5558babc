defaults:
  - gdpo_schema

lr_adapter: 1.0e-5
lr_full: 1.0e-6
rewards: []
max_completion_length: 512
temperature: 1.0
top_p: 1.0
epsilon: 0.2
num_iterations: 1
num_generations: 8
beta: 0
loss_type: dapo
multi_objective_aggregation: normalize_then_sum
