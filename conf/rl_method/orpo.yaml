defaults:
  - orpo_schema

lr_adapter: 5.0e-5
lr_full: 5.0e-6
beta: 0.1  # the paper's lambda
nll_on_prompt: true  # false: the NLL covers the chosen answer alone
