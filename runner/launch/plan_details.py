"""The second part of a run's plan: its data, its model, its memory by part, its launch and its keys."""

import logging
import math
import shlex
from dataclasses import is_dataclass
from typing import TYPE_CHECKING

from runner.check.resolution import Resolution
from runner.config.credentials import without_secrets
from runner.config.schema import RunConfig
from runner.config.storage import to_display_yaml, walk
from runner.core.json_values import as_list
from runner.core.machine import GIB
from runner.launch.torchrun import worker_command
from runner.runs.folder import RunFolder
from runner.specs.run import ResolvedRun

if TYPE_CHECKING:
    from runner.check.memory.sizing import Memory

log = logging.getLogger(__name__)

# What the parts of a memory estimate are, where their names do not say it.
PART_MEANINGS = {
    "weight copies": "gathered, cast or dequantized during a pass",
    "head": "logits of the output layer",
    "retained prompts": "the pass that measures forgetting",
    "rollout cache": "KV cache for sampling",
    "runtime": "libraries and the allocator's overhead",
}


def describe_pack_size(config: RunConfig) -> str:
    """Return the sentence in which the plan and the run's log state a resolved run's `train.pack_tokens`."""
    return f"Pack size: up to {config.train.pack_tokens:,} tokens in one forward pass."


def show_details(resolution: Resolution) -> None:
    """Show the notes on the data, the model's parameters, the pack size, and the parts of the memory estimate."""
    if resolution.data:
        log.info("\nData:")
        for note in resolution.data.notes:
            log.info("  %s", note)
    memory = resolution.memory
    if memory is None:
        return
    _show_model(resolution, memory)

    unit = "GPU" if resolution.config.hardware.device == "cuda" else "process"
    assumed = ""
    if not resolution.data:
        assumed = ", if rows are as long as data.max_length"
    log.info("\nMemory per %s, in GiB%s:", unit, assumed)
    _show_parts(memory.estimate.parts)
    if counted_packs := _describe_counted_packs(resolution.config, memory.estimate.tokens):
        log.info("  %s", counted_packs)
    if memory.host is not None:
        log.info("\nHost memory per node, in GiB (loading and saving do not happen at the same time):")
        _show_parts(memory.host.parts)


def _show_model(resolution: Resolution, memory: "Memory") -> None:
    """Show the model's parameters, and how rows will be put through it."""
    from runner.check.memory.estimate import trained_parameters

    config = resolution.config
    source = ""
    if resolution.facts.model is None:
        source = " (from the sizes kept for this preset)"
    if memory.tower is not None:
        source = f", and {memory.tower.parameters:,} in the vision tower{source}"
    trained = trained_parameters(config, memory.shape)
    log.info("\nModel:")
    log.info("  Parameters: %s%s; %s are trained.", f"{memory.shape.parameters:,}", source, f"{trained:,}")
    if config.engine.name == "packed":
        from runner.scoring.miniature import expected_layout

        options = {"scalar_head": config.rl_method.scalar_head, "own_code": config.model.trust_remote_code}
        layout = expected_layout(memory.shape.settings, **options)
        meaning = ""
        if layout and layout.shared:
            meaning = " A prompt is computed once for all of its completions."
        log.info("  Layout: %s.%s", layout or "not known before the weights load", meaning)
    if isinstance(config.train.pack_tokens, int):
        log.info("  %s", describe_pack_size(config))
    else:
        log.info("  Micro-batch: up to %s tokens in one forward pass, with padding.", f"{memory.estimate.tokens:,}")


def _describe_counted_packs(config: RunConfig, counted_tokens: int) -> str | None:
    """Return why the estimate counts the activations of less or more than one pack, or None if it counts one."""
    pack_tokens = config.train.pack_tokens
    if not isinstance(pack_tokens, int) or counted_tokens == pack_tokens:
        return None
    packs = counted_tokens / pack_tokens
    if packs < 1:
        return f"The activations are those of the fullest pack, which is {math.ceil(100 * packs)}% full."
    return f"The activations are those of {packs:.1f} packs, which are kept until the step's KL term is known."


def _show_parts(parts: dict[str, float]) -> None:
    """Show the parts of a memory estimate, one on each line."""
    for name, size in parts.items():
        log.info("%s", f"  {name:<20} {size / GIB:7.2f}  {PART_MEANINGS.get(name, '')}".rstrip())


def show_launch(run: ResolvedRun) -> None:
    """Show the torchrun command that would start the run's workers."""
    if run.hardware.world_size == 1:
        log.info("\nLaunch: in one process, without torchrun.")
    else:
        arguments = worker_command(run.hardware, RunFolder(run.output_dir))[3:]
        log.info("\nLaunch: Espalier runs this on each node:\n  %s", shlex.join(["torchrun", *arguments]))


def show_config(given: RunConfig, resolved: RunConfig, *, every_key: bool) -> None:
    """Show the keys that differ from their defaults, or with `every_key` the whole config.

    Those that the user has set are listed apart from those that resolving has chosen.
    """
    if every_key:
        log.info("\n%s", to_display_yaml(resolved))
        return
    defaults = {key: value for key, _, value in walk(RunConfig(rl_method=type(resolved.rl_method)()))}
    given_values = {key: value for key, _, value in walk(given)}
    set_by_user = [f"  rl_method: {resolved.rl_method.name}"]
    chosen = []
    for key, _, value in walk(resolved):
        has_keys_below = any(map(is_dataclass, as_list(value)))
        if has_keys_below or value == defaults.get(key):
            continue
        line = f"  {key}: {without_secrets(value, key)}"
        if given_values.get(key) == defaults.get(key):
            chosen.append(line)
        else:
            set_by_user.append(line)
    log.info("\nSet by the command and its presets (--all prints every key):\n%s", "\n".join(set_by_user))
    if chosen:
        log.info("Chosen automatically:\n%s", "\n".join(chosen))
