CASES = {"dpo-loss": (["rl_method.loss_type=aot"], ["rl_method.loss_type=aot", "engine=trl"])}
