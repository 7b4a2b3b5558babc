"""Where training starts: the base model's files, and the adapter that `init_from` puts on top."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.config.schema import RunConfig
from runner.config.storage import load_config
from runner.errors import Refusal


@dataclass(frozen=True)
class Start:
    base: str
    revision: str | None
    adapter: Path | None = None
    earlier: RunConfig | None = None  # the run that `init_from` names


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise Refusal(f"Cannot read {path}: {error}") from error


def trained_folder(path: str, key: str) -> tuple[Path, RunConfig | None]:
    """The folder with the weights, given it or its run folder, and the run's config where there is one."""
    folder = Path(path).expanduser().resolve()
    if (folder / "config.yaml").is_file():
        if not (folder / "final").is_dir():
            raise Refusal(f"{key}={path} has no final/: that run did not finish. Repeat its command to finish it.")
        folder = folder / "final"
    if not (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file():
        raise Refusal(f"{key}={path} is neither a run folder nor a PEFT adapter's folder.")
    in_run = folder.name == "final" and (folder.parent / "config.yaml").is_file()
    return folder, load_config(folder.parent / "config.yaml") if in_run else None


def same_model(first: str, second: str) -> bool:
    return first == second or (Path(first).is_dir() and Path(first).resolve() == Path(second).resolve())


def find_start(config: RunConfig) -> Start:
    if config.init_from is None:
        return Start(config.model.path, config.model.revision)
    folder, earlier = trained_folder(config.init_from, "init_from")
    if not (folder / "adapter_config.json").is_file():
        if earlier is None:
            raise Refusal(f"init_from={config.init_from} is a whole model. Give it as model.path instead.")
        _check_origin(config, earlier.model.path, earlier.model.revision, earlier.rl_method.scalar_head)
        return Start(str(folder), None, earlier=earlier)

    stored = read_json(folder / "adapter_config.json")
    if stored.get("peft_type") != "LORA" or config.adapter.name == "prompt_tuning":
        raise Refusal("init_from continues from LoRA-family adapters and whole models only, not with prompt tuning.")
    base, revision = stored.get("base_model_name_or_path") or config.model.path, stored.get("revision")
    origin = (earlier.model.path, earlier.model.revision) if earlier else (base, revision or config.model.revision)
    _check_origin(config, *origin, stored.get("task_type") == "SEQ_CLS")
    if config.adapter.is_lora:
        _check_shape(config, stored)
    # An adapter trained on top of a fully tuned run has that run's weights as its base.
    on_origin = same_model(base, config.model.path) or earlier is None or earlier.init_from is None
    if on_origin:
        return Start(config.model.path, config.model.revision, folder, earlier)
    return Start(base, revision, folder, earlier)


def _check_origin(config: RunConfig, path: str, revision: str | None, has_scalar_head: bool) -> None:
    if not same_model(path, config.model.path) or revision != config.model.revision:
        fix = f"model.path={path}" + (
            f" model.revision={revision or 'null'}" if revision != config.model.revision else ""
        )
        raise Refusal(f"init_from={config.init_from} was trained from {path}, not {config.model.path}. Set {fix}.")
    if has_scalar_head and not config.rl_method.scalar_head:
        raise Refusal(
            f"init_from={config.init_from} is a reward model, which cannot write text. "
            f"To train against it, set rl_method.rewards=[{config.init_from}] with an online method."
        )


def _check_shape(config: RunConfig, stored: dict[str, Any]) -> None:
    changes_base = {
        "init_lora_weights": stored.get("init_lora_weights", True)
        not in (True, False, "gaussian", "eva", "orthogonal"),
        "bias": stored.get("bias", "none") != "none",
        **{key: bool(stored.get(key)) for key in ("alora_invocation_tokens", "layer_replication")},
    }
    for key in (key for key, changes in changes_base.items() if changes):
        raise Refusal(
            f"init_from={config.init_from} has {key}={stored[key]}, which changes the base model too. "
            "Set adapter=none to merge it and tune all weights, or merge it with peft and give that as model.path."
        )
    adapter, fixes = config.adapter, []
    if bool(stored.get("use_dora")) != (adapter.name == "dora"):
        fixes.append("adapter=dora" if stored.get("use_dora") else "adapter=lora")
    if stored.get("r") != adapter.r:
        fixes.append(f"adapter.r={stored.get('r')}")
    if stored.get("lora_alpha") != adapter.alpha:
        fixes.append(f"adapter.alpha={stored.get('lora_alpha')}")
    if fixes:
        raise Refusal(
            f"init_from={config.init_from} has another adapter shape than this run. Set {' '.join(fixes)}, "
            "or adapter=none to merge it and tune all weights."
        )
