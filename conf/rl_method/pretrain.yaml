defaults:
  - pretrain_schema

lr_adapter: 2.0e-4
lr_full: 2.0e-5
