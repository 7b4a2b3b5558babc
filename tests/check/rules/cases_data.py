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
    "what-is-trained": (["rl_method=dpo", "data.history=per_turn"], ["rl_method=sft", "data.history=per_turn"]),
    "chat-template-kwargs": (
        ["data.chat_template_kwargs.tokenize=true"],
        ["data.chat_template_kwargs.enable_thinking=false"],
    ),
    "winner-values": (["data.winner_values=[1,1]"], ["data.winner_values=[1,2]"]),
    "label-values": (["data.label_values=[Up,up]"], ["data.label_values=[1,-1]"]),
    "feedback-key-without-effect": (["rl_method=dpo", "data.threshold=3"], ["rl_method=kto", "data.threshold=3"]),
    "mix-threshold": (
        ["rl_method=dpo", "data.mix=[{path:a.jsonl,threshold:3}]"],
        ["rl_method=sft", "data.mix=[{path:a.jsonl,threshold:3}]"],
    ),
    "dedupe-needs-all-rows": (
        ["data.dedupe=exact", "data.streaming=true", "train.max_steps=5"],
        ["data.dedupe=exact", "train.max_steps=5"],
    ),
    "data-encoding": (["data.encoding=ansi-1252"], ["data.encoding=windows-1252"]),
}
