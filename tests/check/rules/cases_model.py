VLLM = ["rl_method=grpo", "rl_method.rewards=[length:9]", "engine=trl", "engine.vllm.mode=server", "hardware=1xa100"]
CASES = {
    "quantized-without-adapter": (["adapter=none", "adapter.quantization=nf4"], ["adapter.quantization=nf4"]),
    "quantization-conflict": (
        ["adapter=qlora", "adapter.quantization=int8"],
        ["adapter=qlora", "adapter.quantization=fp4"],
    ),
    "no-targets": (["adapter.targets=[]"], ["adapter.targets=[q_proj]"]),
    "bad-pattern": (["adapter.targets=['(q_proj']"], ["adapter.targets='.*(q|v)_proj'"]),
    "adapter-keys": (["adapter.freeze=[embed]"], ["adapter=none", "adapter.freeze=[embed]"]),
    "experts-need-plain-lora": (["adapter=dora", "adapter.experts=true"], ["adapter.experts=true"]),
    "experts-left-out": (["adapter=dora"], ["adapter=dora", "adapter.experts=false"], {"model": {"num_experts": 4}}),
    "unknown-experts": ([], ["adapter.experts=false"], {"has_unknown_experts": True}),
    "packed-experts-with-vllm": ([*VLLM, "adapter=qlora"], VLLM, {"model": {"num_experts": 4}}),
    "serving-format": (
        ["adapter=none"],
        ["adapter=none"],
        {"model": {"quantization_config": {"quant_method": "modelopt"}}},
        {"model": {"quantization_config": {"quant_method": "fp8"}}},
    ),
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
}
