defaults:
  - dpo_schema

lr_adapter: 2.0e-5
lr_full: 1.0e-6
beta: 0.1
label_smoothing: 0
rpo_alpha: 0  # weight of the chosen answer's NLL
loss_type: sigmoid
