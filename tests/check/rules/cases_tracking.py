SERVICE = "tests.support.sample_plugins.Service"

CASES = {
    "wandb-unused": (["wandb.name=mine"], ["wandb.name=mine", "wandb.mode=offline"]),
    "wandb-name": (["wandb.mode=offline", "wandb.project=team/x"], ["wandb.mode=offline", "wandb.project=team-x"]),
    "credential": ([f"plugins=[{{path:{SERVICE},api_key:abc}}]"], [f"plugins=[{{path:{SERVICE},end_token:abc}}]"]),
    "redacted": (["data.path=https://REDACTED@127.0.0.1/a.jsonl"], ["data.path=https://ann@127.0.0.1/a.jsonl"]),
}
