TRL = "engine=trl"
GRPO = [TRL, "rl_method=grpo", "rl_method.rewards=[final_number]"]
LLAMA = {"model": {"model_type": "llama"}}

CASES = {
    "trl-tools": (
        ["engine=trl", "rl_method=rloo", "rl_method.environment=env.py:Game"],
        ["engine=trl", "rl_method=grpo", "rl_method.environment=env.py:Game"],
    ),
    "needs-trl-engine": (["engine.vllm.mode=server"], [*GRPO, "engine.vllm.mode=server"]),
    "needs-packed-engine": ([TRL, "precompute_reference=true"], ["precompute_reference=true"]),
    "trl-adapter": ([TRL, "adapter=prompt_tuning", "rl_method=orpo"], [TRL, "adapter=prompt_tuning", "rl_method=dpo"]),
    "trl-micro-batch": ([TRL, "train.pack_tokens=199"], [TRL, "train.pack_tokens=200"], {"longest_sequence": 100}),
    "micro-batch-overrules": ([TRL, "engine.micro_batch=2", "train.pack_tokens=512"], [TRL, "engine.micro_batch=2"]),
    "trl-attention": (
        [TRL, "model.attention=flash", "hardware=cpu"],
        [TRL, "model.attention=flash", "hardware=1xa100"],
    ),
    "trl-left-padding": (GRPO, GRPO[1:], {"model": {"model_type": "gpt2", "n_positions": 1024}}),
    "vllm": (
        [*GRPO, "hardware=8xa100", "engine.vllm.mode=colocate", "engine.vllm.tensor_parallel_size=3"],
        [*GRPO, "hardware=8xa100", "engine.vllm.mode=colocate", "engine.vllm.tensor_parallel_size=4"],
    ),
    "trl-trainer": ([TRL, "engine.trainer_cls=trl.KTOTrainer"], [TRL, "engine.trainer_cls=trl.DPOTrainer"], LLAMA),
    "trl-arguments": ([TRL, "engine.args.ld_alpa=0.5"], [TRL, "engine.args.ld_alpha=0.5"], LLAMA),
}
