"""Translates an Axolotl config into ours. Where Axolotl's default differs from ours, the translation states it.

The method and the plugins are translated here, and the other parts in the modules beside this one.
"""

import dataclasses
from pathlib import Path
from typing import Any

from runner.config.peers import AXOLOTL
from runner.methods.online import OnlineMethod
from runner.methods.registry import METHODS
from runner.migrate.axolotl.data import is_raw_text, translate_data
from runner.migrate.axolotl.images import translate_images
from runner.migrate.axolotl.model import translate_model
from runner.migrate.axolotl.training import translate_training
from runner.migrate.online import NO_SERVER, as_file_reference, translate_online_options, translate_reward_scaling
from runner.migrate.translation import KeyReader, Translation

RL_METHODS = ("dpo", "ipo", "kto", "orpo", "simpo", "grpo", "gdpo")  # the values of `rl` that we have
# The defaults of the TRL config that Axolotl fills, where ours differ.
AXOLOTL_DEFAULTS: dict[str, dict[str, Any]] = {"simpo": {"beta": 0.1, "cpo_alpha": 1.0}}
# Plugins that bring kernels, logging or a way to spread the work, by their package under axolotl.integrations.
INCIDENTAL_PLUGINS = ("liger", "cut_cross_entropy", "kernels", "swanlab", "lm_eval", "expert_parallel")


def translate_axolotl(values: dict[str, Any], gpus: int | None, folder: Path) -> Translation:
    """Return our config for Axolotl's `values`, with what became of each key.

    `gpus` is how many Axolotl would run on. `folder` holds the config, and perhaps files that it names.
    """
    translation = Translation(peer=AXOLOTL)
    config = translation.config
    keys = KeyReader(values, translation)
    _translate_method(keys, folder)

    # These two are Axolotl's defaults.
    config.data.max_length = 512
    config.data.eval_fraction = 0.0
    keys.copy_renamed()

    translate_model(keys)
    translate_data(keys)
    translate_images(keys)
    translate_training(keys, gpus, folder)
    _translate_plugins(keys)
    if config.wandb.project and "wandb.mode" not in translation.origins:
        config.wandb.mode = "online"
    keys.record_not_needed("use_wandb", "wandb.project turns it on")
    keys.finish()
    return translation


def _translate_method(keys: KeyReader, folder: Path) -> None:
    """Set `rl_method` from Axolotl's `rl`, `reward_model` and `trl`."""
    name = _choose_method(keys)
    method = METHODS[name](**AXOLOTL_DEFAULTS.get(name, {}))
    keys.translation.config.rl_method = method
    if name == "reward":
        keys.record_lost_unless("num_labels", (1,), "A reward model has one output.")
    keys.copy_to("beta", "rl_method.beta")

    trl = keys.section("trl")
    if isinstance(method, OnlineMethod):
        _translate_rewards(trl, method, folder)
        translate_online_options(trl, method)
        keys.record_not_needed("vllm", NO_SERVER)
    for field in dataclasses.fields(method):
        if field.name not in ("name", "scale_rewards") and not field.name.startswith("vllm_"):
            trl.copy_to(field.name, f"rl_method.{field.name}")
    if trl.values.get("beta") is not None:
        keys.values.pop("rl_beta", None)  # Axolotl prefers trl.beta
    trl.finish()


def _choose_method(keys: KeyReader) -> str:
    """Return the name of our method. SFT stands in for one that we lack."""
    name = keys.take("rl")
    if name in RL_METHODS:
        return name
    if name:
        keys.record_lost("rl", f"Its methods here are {', '.join(RL_METHODS)}. SFT stands in for it.")
        for key in (str(name), "trl", "vllm"):
            keys.record_not_needed(key, "they belong to a method that is lost")
            keys.values.pop(key, None)
        return "sft"
    if keys.take("reward_model"):
        return "reward"
    if is_raw_text(keys):
        return "pretrain"
    return "sft"


def _translate_rewards(trl: KeyReader, method: OnlineMethod, folder: Path) -> None:
    """Set an online method's rewards, and how they are scaled."""
    for entry in trl.take("reward_funcs", [], list[str]):
        if "/" in entry and not Path(entry).is_dir():
            trl.record_lost(
                "reward_funcs", f"Download the reward model {entry}, and list its folder in rl_method.rewards."
            )
        else:
            method.rewards.append(as_file_reference(entry, folder))

    translate_reward_scaling(trl)


def _translate_plugins(keys: KeyReader) -> None:
    """Record each of Axolotl's plugins as not needed or as lost."""
    for plugin in keys.take("plugins", [], list[str]):
        package = plugin.removeprefix("axolotl.integrations.").partition(".")[0]
        if package in INCIDENTAL_PLUGINS:
            keys.translation.not_needed.setdefault("plugins for speed or logging", []).append(plugin.rpartition(".")[2])
        else:
            keys.translation.lost.append(f"plugins: {plugin}. Axolotl's plugins do not run here.")
