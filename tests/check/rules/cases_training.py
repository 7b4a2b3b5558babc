REENTRANT = ["rl_method=kto", "adapter=qlora", "train.gradient_checkpointing=true", "train.use_reentrant=true"]

CASES = {
    "reentrant-qlora": ([*REENTRANT, "hardware=2xcpu"], [*REENTRANT, "hardware=cpu"]),
    "retain-without-text": (["rl_method=reward", "retain.weight=1"], ["rl_method=sft", "retain.weight=1"]),
    "batch-below-processes": (["hardware=8xa100", "train.batch_size=7"], ["hardware=8xa100", "train.batch_size=8"]),
    "one-row-statistic": (["rl_method=kto", "train.batch_size=1"], ["rl_method=kto", "train.batch_size=2"]),
    "no-evaluation-data": (
        ["train.eval_every=5", "data.eval_fraction=0"],
        ["train.eval_every=5", "data.eval_fraction=0.01"],
    ),
    "cadence": (
        ["train.eval_every=2", "train.evals_per_epoch=4"],
        ["train.eval_every=0.25", "train.saves_per_epoch=4"],
    ),
    "best-without-evaluations": (["train.keep_best=true"], ["train.keep_best=true", "train.evals_per_epoch=2"]),
    "optimizer-settings": (["train.optimizer=sgd", "train.eps=1e-6"], ["train.optimizer=muon", "train.eps=1e-6"]),
    "tf32": (["hardware=1xa100", "train.tf32=true"], ["hardware=1xa100", "hardware.dtype=fp32", "train.tf32=true"]),
    "shrink-packs": (
        ["adapter.dropout=0.1", "train.shrink_packs=true"],
        ["hardware=8xa100", "train.shrink_packs=true"],
    ),
    "pack-too-small": (["train.pack_tokens=99"], ["train.pack_tokens=100"], {"longest_row": 100}),
    "engine-attention": (["model.attention=flex", "hardware=cpu"], ["model.attention=flex", "hardware=1xa100"]),
    "paged-on-cpu": (
        ["train.optimizer=paged_adamw", "hardware=cpu"],
        ["train.optimizer=paged_adamw", "hardware=1x4090"],
    ),
}
