defaults:
  - simpo_schema

lr_adapter: 2.0e-5
lr_full: 1.0e-6
beta: 2.0
gamma: 0.5
label_smoothing: 0
cpo_alpha: 0  # weight of the chosen answer's NLL
