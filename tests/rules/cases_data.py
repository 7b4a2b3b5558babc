"""For each rule on the data: overrides that trip it, and overrides that just pass."""

CASES = {
    "stream-needs-max-steps": (["data.streaming=true"], ["data.streaming=true", "train.max_steps=1"]),
    "stride-below-max-length": (
        ["rl_method=pretrain", "data.max_length=256"],
        ["rl_method=pretrain", "data.max_length=257"],
    ),
    "max-prompt-length": (["data.max_prompt_length=2048"], ["data.max_prompt_length=2047"]),
    "data-key-without-effect": (["data.stride=256"], ["rl_method=pretrain", "data.stride=256"]),
    "column-roles": (["data.columns.promt=q"], ["data.columns.prompt=prompt"]),
    "data-mix": (
        ["data.mix=[{path:a.jsonl,weight:1},{path:b.jsonl,weight:0}]"],
        ["data.mix=[{path:a.jsonl,weight:1},{path:b.jsonl,weight:0.01}]"],
    ),
    "data-encoding": (["data.encoding=ansi-1252"], ["data.encoding=windows-1252"]),
}
