"""Translates a config of LLaMA-Factory into ours. Where its default differs from ours, the translation states it.

The method is translated here, and the other parts in the modules beside this one.
"""

from pathlib import Path
from typing import Any

from runner.config.peers import LLAMA_FACTORY
from runner.config.schema import RunConfig
from runner.core.errors import Refusal, command
from runner.methods.registry import METHODS
from runner.migrate.llamafactory.data import translate_data
from runner.migrate.llamafactory.images import translate_images
from runner.migrate.llamafactory.model import translate_model
from runner.migrate.llamafactory.templates import translate_template
from runner.migrate.training_arguments import translate_training_arguments
from runner.migrate.translation import KeyReader, Translation

METHODS_BY_STAGE = {"pt": "pretrain", "sft": "sft", "rm": "reward", "dpo": "dpo", "kto": "kto"}
# LLaMA-Factory leaves these to transformers.
TRAINER_DEFAULTS = {
    "learning_rate": 5e-5,
    "num_train_epochs": 3.0,
    "lr_scheduler_type": "linear",
    "per_device_train_batch_size": 8,
    "logging_steps": 500,
}
DEFAULT_LORA_RANK = 8
DEFAULT_PREF_BETA = 0.1
# The features that we lack, by the key that turns each on: the prefix of its options, and what happens instead.
LACKING_FEATURES = {
    "use_galore": ("galore_", "The optimizer keeps its full state. train.optimizer=adamw_8bit needs less memory."),
    "use_apollo": ("apollo_", "The optimizer keeps its full state. train.optimizer=adamw_8bit needs less memory."),
    "use_badam": ("badam_", "All layers are trained in every step."),
    "use_adam_mini": ("adam_mini_", "AdamW stands in for it."),
    "use_dft_loss": ("dft_", "SFT has the plain negative log-likelihood."),
    "use_asft_loss": ("asft_", "SFT has the plain negative log-likelihood. retain.weight adds a KL term."),
    "use_eaft_loss": ("eaft_", "SFT has the plain negative log-likelihood."),
    "pissa_init": ("pissa_", "LoRA starts from its usual random A and zero B."),
    "fp8": ("fp8_", "Training computes in 16 or 32 bits."),
}
# Its options for generating, which training does not read.
GENERATION_KEYS = (
    "do_sample temperature top_p top_k num_beams max_length max_new_tokens repetition_penalty length_penalty "
    "skip_special_tokens infer_backend infer_dtype"
)


def translate_llamafactory(values: dict[str, Any], gpus: int | None, folder: Path) -> Translation:
    """Return our config for LLaMA-Factory's `values`, with what became of each key.

    `gpus` is how many it would run on. `folder` holds the config, and perhaps files that it names.
    """
    _refuse_unless_training(values)
    translation = Translation(RunConfig(), peer=LLAMA_FACTORY)
    config = translation.config
    keys = KeyReader(values, translation)
    keys.take("do_train")
    _choose_method(keys)
    config.adapter.r = DEFAULT_LORA_RANK
    if hasattr(config.rl_method, "beta"):
        keys.set("rl_method.beta", DEFAULT_PREF_BETA, "pref_beta")
    keys.copy_renamed()

    _translate_loss(keys)
    translate_model(keys)
    datasets = translate_data(keys, folder)
    translate_template(keys, datasets)
    translate_images(keys, datasets)
    _translate_training(keys, gpus, folder)
    _translate_lacking_features(keys)
    for key in keys.values:
        if key in GENERATION_KEYS.split() or key.startswith(("vllm_", "sglang_")):
            keys.record_not_needed(key, "training generates no text")
    keys.finish()
    return translation


def _refuse_unless_training(values: dict[str, Any]) -> None:
    """Refuse a config that does not train, and name the command that does its job."""
    if "model_name_or_path" not in values:
        raise Refusal(
            "It is for LLaMA-Factory's experimental trainer, v1, which is not converted. Convert a config with "
            f"model_name_or_path and stage, or give this one's keys to `{command('plan')}` as KEY=VALUE."
        )
    if values.get("do_train"):
        return
    model = values.get("adapter_name_or_path") or values["model_name_or_path"]
    if values.get("export_dir"):
        job = "exports a model"
        fix = command("export", model, values["export_dir"])
    elif values.get("task"):
        job = "runs a benchmark"
        fix = command("compare", model, "--tasks", str(values["task"]).partition("_")[0])
    elif values.get("do_predict"):
        job = "writes a model's answers"
        fix = command("generate", model, "--input", "FILE", "--output", "answers.jsonl")
    elif values.get("do_eval") and not values.get("dataset"):
        job = "evaluates a model"
        fix = command("compare", model, "--data", "FILE")
    elif not values.get("dataset") and not values.get("stage"):
        job = "chats with a model"
        fix = command("chat", model)
    else:
        return
    raise Refusal(f"It is a config of LLaMA-Factory that {job}, and trains nothing. That needs no config here: {fix}")


def _choose_method(keys: KeyReader) -> None:
    """Set `rl_method` from `stage` and `pref_loss`. Refuse PPO, for which no method could stand in."""
    stage = keys.take("stage", "sft", str)
    if stage == "ppo":
        raise Refusal(
            "There is no PPO here. GRPO and RLOO also learn from a reward model, and need no value model. Convert the "
            "config with `stage: sft`, and run the result with rl_method=grpo 'rl_method.rewards=[REWARD_MODEL]'. "
            "A config with `stage: rm` converts to a run that trains such a model."
        )
    if stage not in METHODS_BY_STAGE:
        raise Refusal(f"stage is one of {', '.join(METHODS_BY_STAGE)}.")

    name = METHODS_BY_STAGE[stage]
    loss = keys.take("pref_loss", "sigmoid", str)
    if stage != "dpo":
        keys.record_not_needed("pref_loss", "LLaMA-Factory reads it for stage dpo only")
    elif loss in ("orpo", "simpo") or (loss == "ipo" and not keys.take("pref_ftx", 0.0, float)):
        name = loss
    keys.translation.config.rl_method = METHODS[name]()
    if name == "dpo" and loss in ("sigmoid", "hinge", "ipo"):
        keys.set("rl_method.loss_type", loss, "pref_loss")
    elif name == "dpo":
        keys.record_lost("pref_loss", "The sigmoid loss stands in for it. rl_method=kto trains on pairs too.")


def _translate_loss(keys: KeyReader) -> None:
    """Translate the terms of the loss that have no key of the same meaning here."""
    name = keys.translation.config.rl_method.name
    if name == "orpo":
        keys.set("rl_method.nll_on_prompt", False, "pref_loss")
    keys.record_lost_unless("ignore_pad_token_for_loss", (True,), "There is no padding to train on.")

    weight_keys = {"dpo": "rl_method.rpo_alpha", "simpo": "rl_method.cpo_alpha"}
    if not keys.take("pref_ftx", 0.0, float):
        keys.record_not_needed("pref_ftx", "switched off")
    elif name in weight_keys:
        keys.copy_to("pref_ftx", weight_keys[name])
        keys.note("pref_ftx", "The SFT term is a mean over a step's tokens. LLaMA-Factory averages each answer first.")
    elif name in ("orpo", "kto"):
        keys.record_lost("pref_ftx", f"rl_method={name} has no further SFT term.")
    else:
        keys.record_not_needed("pref_ftx", "LLaMA-Factory reads it for stages dpo and kto only")


def _translate_training(keys: KeyReader, gpus: int | None, folder: Path) -> None:
    """Fill in the `train`, `hardware` and `wandb` sections."""
    config = keys.translation.config
    # The first key checkpoints by default. The second is transformers', and turns it on whatever the first says.
    is_disabled = keys.take("disable_gradient_checkpointing", False, bool)
    config.train.gradient_checkpointing = keys.take("gradient_checkpointing", False, bool) or not is_disabled
    keys.record_not_needed("gradient_checkpointing_kwargs", "whole layers are recomputed, with the same gradients")

    keys.record_not_needed("tf32", "it matters in fp32 only")

    is_packed = keys.take("packing", config.rl_method.name == "pretrain", bool) or keys.values.get("neat_packing")
    if is_packed and config.rl_method.row_kind in ("completions", "text") and not keys.values.get("neat_packing"):
        keys.note("packing", "Rows that share a pack do not attend to each other here, as with neat_packing.")
    workers = keys.take("ray_num_workers", None, int)
    translate_training_arguments(keys, TRAINER_DEFAULTS, gpus or workers, folder, is_packed=bool(is_packed))
    if keys.take("use_muon", False, bool):
        config.train.optimizer = "muon"


def _translate_lacking_features(keys: KeyReader) -> None:
    """Record each feature that we lack as lost, once, and its options as not needed."""
    for switch, (prefix, instead) in LACKING_FEATURES.items():
        if keys.take(switch):
            keys.record_lost(switch, instead)
        for key in keys.values:
            if key.startswith(prefix) and keys.is_unread(key):
                keys.record_not_needed(key, "they belong to a feature that is lost or off")
    for key in keys.values:
        if key.startswith(("ppo_", "reward_model")):
            keys.record_not_needed(key, "LLaMA-Factory reads them for stage ppo only")
        elif key.endswith("_hub_token"):
            keys.record_not_needed(key, "the hub's token comes from HF_TOKEN or from `hf auth login`")
    keys.record_not_needed("cache_dir", "HF_HOME says where downloads go")
