SPLIT = ["hardware=8xa100", "hardware.context_parallel=2"]
CHECKPOINTED = "train.gradient_checkpointing=true"

CASES = {
    "context-parallel-recurrent": (
        SPLIT,
        SPLIT,
        {"model": {"layer_types": ["linear_attention", "full_attention"]}},
        {"model": {"layer_types": ["sliding_attention", "full_attention"]}},
    ),
    "reentrant-shared-key-values": (
        [CHECKPOINTED, "train.use_reentrant=true"],
        [CHECKPOINTED],
        {"model": {"num_kv_shared_layers": 2}},
    ),
}
