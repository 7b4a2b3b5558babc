FSDP = ["hardware=8xa100", "hardware.strategy=fsdp"]

CASES = {
    "offload-unsharded": (["hardware=8xa100", "hardware.cpu_offload=true"], [*FSDP, "hardware.cpu_offload=true"]),
    "quantization-storage": (
        [*FSDP, "adapter=qlora", "adapter.quant_storage=fp32"],
        [*FSDP, "adapter=qlora", "adapter.quant_storage=bf16"],
    ),
    "unshardable-weights": ([*FSDP, "adapter=lora8bit"], [*FSDP, "adapter=qlora"]),
    "unshardable-optimizer": (
        ["hardware=8xa100", "hardware.strategy=zero2", "train.optimizer=adamw_8bit"],
        [*FSDP, "train.optimizer=adamw_8bit"],
    ),
    "context-parallel": (
        ["hardware=8xa100", "hardware.context_parallel=3"],
        ["hardware=8xa100", "hardware.context_parallel=4"],
    ),
}
