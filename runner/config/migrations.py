"""Brings the config of a stored run up to date, so that the run goes on, and is read, as it was trained.

Every stored config is opened by `storage.load_config`, which calls `move_renamed_keys` and `fill_missing_keys`. A
command that is repeated on an old run folder takes the same values from the folder's config with `keep_former_values`.

To change what a run does without changing stored runs, add a line to `FORMER_VALUES`. If no key has a value for the
former behaviour, and a new run would not want one, add a switch to `CompatConfig` first.
"""

from collections.abc import Callable, Mapping
from typing import Any

from runner.config.schema import RunConfig
from runner.methods.grpo import DEFAULT_CISPO_CAP, GRPO, TRL_CORRECTION
from runner.methods.online import OnlineMethod

# These functions describe earlier releases, so they do not call the code that decides the same things today.


def _former_recomputed_layers(config: RunConfig) -> str:
    """Return the former `train.recomputed_layers`: `all` if the packed engine checkpoints gradients, else `auto`.

    Gradient checkpointing used to recompute every layer.
    """
    if config.train.gradient_checkpointing and config.engine.name == "packed":
        return "all"
    return "auto"


def _former_held_tokens(config: RunConfig) -> int | str:
    """Return the former `train.held_tokens`: 0 for KTO on the packed engine under DDP, else `auto`.

    Only the last pack used to keep its activations until KTO's KL was known.
    """
    if config.rl_method.has_statistic and config.engine.name == "packed" and config.hardware.strategy == "ddp":
        return 0
    return "auto"


def _former_cispo_cap(config: RunConfig) -> float:
    """Return the former `cispo_cap`: `epsilon` for a CISPO run without `epsilon_high`, else today's default."""
    method = config.rl_method
    if isinstance(method, GRPO) and method.loss_type == "cispo" and method.epsilon_high is None:
        return method.epsilon
    return DEFAULT_CISPO_CAP


def _continues_another_run(config: RunConfig) -> bool:
    """True if the run starts from what another run trained."""
    return config.init_from is not None


def _samples_completions(config: RunConfig) -> bool:
    """True if the run's method is an online one, which is the kind that has rewards."""
    return isinstance(config.rl_method, OnlineMethod)


# For each key, the value with which a run behaves as it did before the key, or its present default, existed.
# A function computes that value from the run's config.
FORMER_VALUES: dict[str, Any | Callable[[RunConfig], Any]] = {
    # Changed after release 7463f3b.
    "model.auto_tokens": False,
    "model.tokenizer": None,
    "adapter.legacy_layers": True,
    "rl_method.max_eval_completions": None,
    "rl_method.reward_timeout": None,
    "train.recomputed_layers": _former_recomputed_layers,
    "train.held_tokens": _former_held_tokens,
    # Changed after release 43b4b5a.
    "data.overlong": "drop",
    "data.history": "final",
    "data.fractional_weights": "ignore",
    "rl_method.vllm_importance_sampling_mode": TRL_CORRECTION,
    "rl_method.cispo_cap": _former_cispo_cap,
    "compat.unchecked_start": _continues_another_run,
    "compat.guess_encoding": True,
    "compat.verbatim_rewards": _samples_completions,
    "compat.unread_feedback": True,
    "compat.literal_chats": True,
    "compat.exact_split": True,
    # Changed with images.
    "compat.unread_images": True,
    # Changed with the Python API's own data sets.
    "compat.unnamed_classes": True,
}
MIGRATED_KEYS = frozenset(FORMER_VALUES)

# The keys that a stored config may have under another name, with their present names.
RENAMED_KEYS = {
    # Written between release 43b4b5a and the next.
    "adapter.legacy_start": "compat.unchecked_start",
    "data.legacy_decoding": "compat.guess_encoding",
    "rl_method.legacy_rewards": "compat.verbatim_rewards",
}


def move_renamed_keys(stored: dict[str, Any]) -> None:
    """Move each renamed key in the plain data of a stored config to its present place."""
    for old_key, new_key in RENAMED_KEYS.items():
        old_section, old_name = old_key.split(".")
        new_section, new_name = new_key.split(".")
        source = stored.get(old_section)
        if isinstance(source, dict) and old_name in source:
            target = stored.setdefault(new_section, {})
            if isinstance(target, dict):  # anything else is refused when the types are checked
                target[new_name] = source.pop(old_name)


def fill_missing_keys(config: RunConfig, stored: Mapping[str, Any]) -> None:
    """Give each key that a stored config lacks its former value. `config` was built from the plain data `stored`."""
    for section, name, former in _former_values(config):
        stored_section = stored.get(section) or {}
        if name not in stored_section:
            setattr(getattr(config, section), name, former)


def keep_former_values(config: RunConfig, earlier: RunConfig) -> None:
    """Copy into `config` each `FORMER_VALUES` value that the stored run `earlier` has, where `config` has the default.

    A command that is repeated to continue a run does not name the keys that were added, or whose defaults changed,
    after that run began.
    """
    for section, name, former in _former_values(config):
        own = getattr(config, section)
        is_at_default = getattr(own, name) == getattr(type(own)(), name)
        if is_at_default and getattr(getattr(earlier, section), name, None) == former:
            setattr(own, name, former)


def _former_values(config: RunConfig) -> list[tuple[str, str, Any]]:
    """Return the section, the name and the former value of each key in `FORMER_VALUES` that this config has."""
    found = []
    for key, former in FORMER_VALUES.items():
        section, name = key.split(".")
        if not hasattr(getattr(config, section), name):  # a key of another method
            continue
        if callable(former):
            former = former(config)
        found.append((section, name, former))
    return found


# The keys that change a source's tokens and came after streams, with the values that the first streams ran with.
# A stored run holds its stream's identity, so the identity leaves a key out while it has its value here.
FORMER_RENDERING: dict[str, Any] = {
    "chat_template_kwargs": {},
    "fold_system": False,
    "history": FORMER_VALUES["data.history"],
    "train_on_prompts": False,
    "fractional_weights": FORMER_VALUES["data.fractional_weights"],
    "mask_answer_prefix": False,
    "max_pixels": None,
}

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")


def guess_encoding(sample: bytes) -> str:
    """Guess a file's encoding, `cp1252` or a UTF, from its first bytes, as releases up to 43b4b5a did.

    Any change to this choice would change a stored run's data.
    """
    import chardet

    found = chardet.detect(
        sample,
        max_bytes=2**20,
        include_encodings=[*_UNICODE, "ascii", "cp1252"],
        no_match_encoding="utf-8",
        prefer_superset=False,
        compat_names=False,
    )["encoding"]
    if found in (None, "ascii"):
        return "utf-8"
    return str(found)
