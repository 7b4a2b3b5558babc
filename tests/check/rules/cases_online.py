GRPO = ["rl_method=grpo", "rl_method.rewards=[length:8]"]
GDPO = ["rl_method=gdpo", "rl_method.rewards=[length:8]"]
VLLM = ["rollout.backend=vllm", "rollout.url=http://127.0.0.1:8000"]
CISPO = [*GRPO, "rl_method.loss_type=cispo"]

CASES = {
    "cispo-cap": ([*CISPO, "rl_method.epsilon_high=0.28"], CISPO),
    "online-no-effect": (
        [*GRPO, "rl_method.sapo_temperature_neg=2"],
        [*GRPO, "rl_method.sapo_temperature_neg=2", "rl_method.loss_type=sapo"],
    ),
    "ahead-uncorrected": (
        ["rl_method=rloo", GRPO[1], *VLLM, "rollout.ahead=true"],
        [*GRPO, *VLLM, "rollout.ahead=true"],
    ),
    "teacher": (["rl_method=distill"], ["rl_method=distill", "rl_method.teacher=org/model"]),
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
}
