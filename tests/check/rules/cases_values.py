CASES = {
    "batch-tokens": (
        ["rl_method=grpo", "rl_method.rewards=[length:9]", "train.batch_tokens=99"],
        ["rl_method=sft", "train.batch_tokens=99"],
    ),
    "out-of-range": (["rl_method.label_smoothing=0.5"], ["rl_method.label_smoothing=0.499"]),
    "unknown-choice": (["train.schedule=cosin"], ["train.schedule=cosine"]),
    "warmup": (["train.warmup=1.5"], ["train.warmup=2"]),
    "no-effect": (["adapter=none", "adapter.r=8"], ["adapter=dora", "adapter.r=8"]),
    "overruled": (["train.epochs=2", "train.max_steps=5"], ["train.epochs=2"]),
}
