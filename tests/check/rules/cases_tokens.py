CASES = {
    "tokens-of-a-reward-model": (
        ["rl_method=reward", "model.pad_token=gap"],
        ["rl_method=sft", "model.pad_token=gap", "model.stop_tokens=[end]"],
        {"model": {"pad_token_id": 0}},
    ),
}
