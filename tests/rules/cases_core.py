from runner.config.hardware import Machine

LAPTOP = Machine(cpus=8, memory_gib=16)
EIGHT_A100 = Machine(gpus=("NVIDIA A100-SXM4-80GB",) * 8, gpu_memory_gib=80, cpus=96, memory_gib=1024)
REENTRANT = ["rl_method=kto", "adapter=qlora", "train.gradient_checkpointing=true", "train.use_reentrant=true"]
GRPO = ["rl_method=grpo", "rl_method.rewards=[length:8]"]
GDPO = ["rl_method=gdpo", "rl_method.rewards=[length:8]"]
FSDP = ["hardware=8xa100", "hardware.strategy=fsdp"]
GPTQ = {"model": {"quantization_config": {"quant_method": "gptq"}}}

CASES = {
    "out-of-range": (["rl_method.label_smoothing=0.5"], ["rl_method.label_smoothing=0.499"]),
    "unknown-choice": (["train.schedule=cosin"], ["train.schedule=cosine"]),
    "warmup": (["train.warmup=1.5"], ["train.warmup=2"]),
    "no-effect": (["adapter=none", "adapter.r=8"], ["adapter=dora", "adapter.r=8"]),
    "overruled": (["train.epochs=2", "train.max_steps=5"], ["train.epochs=2"]),
    "reentrant-qlora": ([*REENTRANT, "hardware=2xcpu"], [*REENTRANT, "hardware=cpu"]),
    "batch-below-processes": (["hardware=8xa100", "train.batch_size=7"], ["hardware=8xa100", "train.batch_size=8"]),
    "one-row-statistic": (["rl_method=kto", "train.batch_size=1"], ["rl_method=kto", "train.batch_size=2"]),
    "no-evaluation-data": (
        ["train.eval_every=5", "data.eval_fraction=0"],
        ["train.eval_every=5", "data.eval_fraction=0.01"],
    ),
    "pack-too-small": (["train.pack_tokens=99"], ["train.pack_tokens=100"], {"longest_row": 100}),
    "engine-attention": (["model.attention=flex", "hardware=cpu"], ["model.attention=flex", "hardware=1xa100"]),
    "paged-on-cpu": (
        ["train.optimizer=paged_adamw", "hardware=cpu"],
        ["train.optimizer=paged_adamw", "hardware=1x4090"],
    ),
    "quantized-without-adapter": (["adapter=none", "adapter.quantization=nf4"], ["adapter.quantization=nf4"]),
    "quantization-conflict": (
        ["adapter=qlora", "adapter.quantization=int8"],
        ["adapter=qlora", "adapter.quantization=fp4"],
    ),
    "no-targets": (["adapter.targets=[]"], ["adapter.targets=[q_proj]"]),
    "router-loss-without-experts": (["model.router_aux_loss_coef=0.01"], [], {"model": {"model_type": "llama"}}),
    "beyond-context": (
        [],
        [],
        {"model": {"max_position_embeddings": 64}, "longest_sequence": 65},
        {"model": {"max_position_embeddings": 64}, "longest_sequence": 64},
    ),
    "beyond-position-table": (
        [],
        [],
        {"model": {"n_positions": 64}, "longest_sequence": 65},
        {"model": {"n_positions": 64}, "longest_sequence": 64},
    ),
    "dtype-unsupported": (["hardware=cpu", "hardware.dtype=bf16"], ["hardware=1xa100", "hardware.dtype=bf16"]),
    "sharding-one-process": (["hardware=cpu", "hardware.strategy=fsdp"], ["hardware=2xcpu", "hardware.strategy=fsdp"]),
    "gpu-on-cpu": (["hardware=cpu", "hardware.gpu=A100"], ["hardware=1x4090", "hardware.gpu=A100"]),
    "hardware-missing": (["hardware=8xh100"], ["hardware=8xa100"], {"machine": EIGHT_A100}),
    "group-too-small": ([*GRPO, "rl_method.num_generations=1"], [*GRPO, "rl_method.num_generations=2"]),
    "no-reward": (["rl_method=rloo"], ["rl_method=rloo", "rl_method.rewards=[exact_match]"]),
    "reward-weights": ([*GRPO, "rl_method.reward_weights=[1,2]"], [*GRPO, "rl_method.reward_weights=[2]"]),
    "gdpo-aggregation": (
        [*GDPO, "rl_method.multi_objective_aggregation=sum_then_normalize"],
        [*GRPO, "rl_method.multi_objective_aggregation=sum_then_normalize"],
    ),
    "completion-too-long": (
        [*GRPO, "data.max_length=600", "data.max_prompt_length=89"],
        [*GRPO, "data.max_length=600", "data.max_prompt_length=88"],
    ),
    "precompute-samples": ([*GRPO, "rl_method.beta=0.1", "precompute_reference=true"], ["precompute_reference=true"]),
    "clip-without-reuse": (
        [*GRPO, "rl_method.epsilon_high=0.28"],
        [*GRPO, "rl_method.epsilon_high=0.28", "rl_method.num_iterations=2"],
    ),
    "offload-unsharded": (["hardware=8xa100", "hardware.cpu_offload=true"], [*FSDP, "hardware.cpu_offload=true"]),
    "quantization-storage": (
        [*FSDP, "adapter=qlora", "adapter.quant_storage=fp32"],
        [*FSDP, "adapter=qlora", "adapter.quant_storage=bf16"],
    ),
    "unshardable-weights": ([*FSDP, "adapter=lora8bit"], [*FSDP, "adapter=qlora"]),
    "unshardable-optimizer": ([*FSDP, "train.optimizer=adamw_8bit"], ["hardware=8xa100", "train.optimizer=adamw_8bit"]),
    "context-parallel": (
        ["hardware=8xa100", "hardware.context_parallel=3"],
        ["hardware=8xa100", "hardware.context_parallel=4"],
    ),
    "gptq-mismatch": (["adapter=qlora"], ["adapter=gptq_lora"], GPTQ),
    "qat-on-quantized": (["qat.enabled=true", "adapter=qlora"], ["qat.enabled=true", "adapter=lora"]),
    "qat-settings": (
        ["qat.enabled=true", "qat.start_step=6", "train.max_steps=5"],
        ["qat.enabled=true", "qat.start_step=5", "train.max_steps=5"],
    ),
}
