defaults:
  - schema

# Chat pairs, for every method but pretrain.
path: HuggingFaceH4/ultrafeedback_binarized
split: train_prefs
eval_split: test_prefs
