"""Axolotl's `rl`, `reward_model` and `trl` as a method."""

import dataclasses
from pathlib import Path
from typing import Any

from runner.methods.online import OnlineMethod
from runner.methods.registry import METHODS
from runner.migrate.data import is_raw_text
from runner.migrate.translation import Keys

RL = ("dpo", "ipo", "kto", "orpo", "simpo", "grpo", "gdpo")
# Where ours differ from those of the TRL config that Axolotl fills.
THEIR_DEFAULTS: dict[str, dict[str, Any]] = {"simpo": {"beta": 0.1, "cpo_alpha": 1.0}}
# Sampling options that we lack, with the values that turn them off.
NEUTRAL = {"top_k": (0, -1), "min_p": (0,), "repetition_penalty": (1,)}
ABOUT_SERVING = (
    "use_vllm vllm_mode vllm_server_host vllm_server_port vllm_server_timeout vllm_enable_sleep_mode vllm_lora_sync "
    "vllm_importance_sampling_cap use_data_producer streaming_partial_batch streaming_min_groups reward_num_workers "
    "skip_zero_advantage_batches"
)
SERVING = "completions are sampled without a server, unless rollout.backend=vllm"


def translate_method(keys: Keys, folder: Path) -> None:
    name = keys.take("rl") or ("reward" if keys.take("reward_model") else "pretrain" if is_raw_text(keys) else "sft")
    if keys.take("rl") and name not in RL:
        keys.lose("rl", f"Its methods here are {', '.join(RL)}. SFT stands in for it.")
        for key in (str(name), "trl", "vllm"):
            keys.skip(key, "they belong to a method that is lost")
            keys.values.pop(key, None)
        name = "sft"
    method = keys.translation.config.rl_method = METHODS[name](**THEIR_DEFAULTS.get(name, {}))
    if name == "reward":
        keys.lose_unless("num_labels", (1,), "A reward model has one output.")
    keys.carry("beta", "rl_method.beta")
    trl = keys.section("trl")
    if isinstance(method, OnlineMethod):
        _online(trl, method, folder)
        keys.skip("vllm", SERVING)
    for field in dataclasses.fields(method):
        if field.name not in ("name", "scale_rewards") and not field.name.startswith("vllm_"):
            trl.carry(field.name, f"rl_method.{field.name}")
    if trl.values.get("beta") is not None:
        keys.values.pop("rl_beta", None)  # Axolotl prefers trl.beta
    trl.finish()


def _online(trl: Keys, method: OnlineMethod, folder: Path) -> None:
    for entry in trl.take("reward_funcs", [], list[str]):
        module, _, function = entry.rpartition(".")
        if "/" in entry and not Path(entry).is_dir():
            trl.lose("reward_funcs", f"Download the reward model {entry}, and list its folder in rl_method.rewards.")
            continue
        # As a file, it is found from any working folder.
        files = (root / f"{module.replace('.', '/')}.py" for root in (Path(), folder))
        method.rewards.append(next((f"{file}:{function}" for file in files if file.is_file()), entry))
    scale = trl.take("scale_rewards", True)
    trl.set(
        "rl_method.scale_rewards", ("group" if scale else "none") if isinstance(scale, bool) else scale, "scale_rewards"
    )
    trl.carry("chat_template_kwargs", "data.chat_template_kwargs")
    for key, neutral in NEUTRAL.items():
        trl.lose_unless(key, neutral, "Sampling has a temperature and top_p.")
    if method.beta or trl.values.get("beta"):
        trl.lose_unless("use_bias_correction_kl", (True,), "The KL term is always weighted by the ratio.")
    if not trl.values.get("sync_ref_model"):
        for key in ("ref_model_mixup_alpha", "ref_model_sync_steps"):
            trl.skip(key, "switched off")
    if trl.take("async_prefetch"):
        trl.lose("async_prefetch", "With rollout.backend=vllm, rollout.ahead=true samples one step ahead.")
    for key in (*ABOUT_SERVING.split(), "vllm_importance_sampling_correction", "vllm_importance_sampling_mode"):
        trl.skip(key, SERVING)
