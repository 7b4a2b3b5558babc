defaults:
  - ipo_schema

lr_adapter: 2.0e-5
lr_full: 1.0e-6
beta: 0.1  # the paper's tau
