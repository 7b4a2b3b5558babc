defaults:
  - kto_schema

lr_adapter: 5.0e-5
lr_full: 1.0e-6
beta: 0.1
desirable_weight: 1.0
undesirable_weight: 1.0
