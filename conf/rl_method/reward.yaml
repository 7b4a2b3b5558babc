defaults:
  - reward_schema

lr_adapter: 1.0e-4
lr_full: 1.0e-5
margin: 0
center_rewards_coefficient: 0
