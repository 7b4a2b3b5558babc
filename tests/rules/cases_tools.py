"""For each rule on plugins, wandb and memory: overrides that trip it, and overrides that just pass."""

TRAINER = "tests.tools.sample_plugins.Trainer"
SERVICE = "tests.tools.sample_plugins.Service"

CASES = {
    "plugin-trainer": (["engine=trl", f"plugins=[{TRAINER},{TRAINER}]"], ["engine=trl", f"plugins=[{TRAINER}]"]),
    "plugin-needs-trl": ([f"plugins=[{TRAINER}]"], ["engine=trl", f"plugins=[{TRAINER}]"]),
    "credential": ([f"plugins=[{{path:{SERVICE},api_key:abc}}]"], [f"plugins=[{{path:{SERVICE},end_token:abc}}]"]),
    "wandb-unused": (["wandb.name=mine"], ["wandb.name=mine", "wandb.mode=offline"]),
    "wandb-name": (["wandb.mode=offline", "wandb.project=team/x"], ["wandb.mode=offline", "wandb.project=team-x"]),
    "out-of-memory": ([], [], {"memory_gib": (24.1, 30, 24)}, {"memory_gib": (20, 24, 24)}),
    "tight-memory": ([], [], {"memory_gib": (20, 24.1, 24)}, {"memory_gib": (20, 24, 24)}),
}
