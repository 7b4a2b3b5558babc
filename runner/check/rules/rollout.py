"""Rules on where the packed engine samples."""

import re
from collections.abc import Iterator
from dataclasses import fields
from importlib import metadata
from urllib.parse import urlsplit

from runner.check.rules.base import Fact, rule
from runner.check.rules.values import without_effect
from runner.config.rule import Facts, Problem
from runner.config.schema import RunConfig
from runner.core.installation import extra_command, find_program
from runner.methods.online import OnlineMethod
from runner.models.base.files import stored_quantization
from runner.specs.rollout import VLLM_LORA_RANKS

# The keys of `rollout` that apply only to a server that the run starts, and those that apply only to vLLM.
STARTED_SERVER_KEYS = ["command", "server_args"]
VLLM_KEYS = ["url", "gpus", *STARTED_SERVER_KEYS, "start_timeout", "timeout", "retries", "ahead"]
NATIVE = "rollout.backend=native"
# Older releases need an older transformers than ours, and send weights through another interface.
OLDEST_VLLM = (0, 36)


def _uses_vllm(config: RunConfig) -> bool:
    """True if the packed engine samples on vLLM in this run."""
    samples = isinstance(config.rl_method, OnlineMethod)
    return samples and config.engine.name == "packed" and config.rollout.backend == "vllm"


@rule("rollout-no-effect")
def rollout_no_effect(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """A `rollout` key is set for a method that does not sample, for `engine=trl`, or for a backend that ignores it."""
    rollout = config.rollout
    names = [field.name for field in fields(rollout)]
    if not isinstance(config.rl_method, OnlineMethod):
        why = f"with rl_method={config.rl_method.name}, which samples nothing"
        yield from without_effect("rollout.", rollout, names, why, "rl_method=grpo")
    elif config.engine.name == "trl":
        yield from without_effect("rollout.", rollout, names, "with engine=trl, which has engine.vllm", "engine=packed")
    elif rollout.backend == "native":
        yield from without_effect("rollout.", rollout, VLLM_KEYS, f"with {NATIVE}", "rollout.backend=vllm")
    else:
        yield from without_effect("rollout.", rollout, ["cache_gib"], "with rollout.backend=vllm", NATIVE)
        if rollout.url:
            why = "on a server that is running"
            yield from without_effect("rollout.", rollout, STARTED_SERVER_KEYS, why, "rollout.url=null")


@rule("rollout-server")
def rollout_server(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """With `rollout.backend=vllm`, both or neither of `rollout.url` and `rollout.gpus` are set, the URL is
    invalid, or the GPUs or the program for starting a server are missing.
    """
    rollout = config.rollout
    if not _uses_vllm(config):
        return
    if bool(rollout.url) == bool(rollout.gpus):
        yield Problem(
            "rollout.backend=vllm needs one server.",
            "either rollout.url=http://HOST:PORT for one that is running, or rollout.gpus=N to start one",
        )
    elif rollout.url and not _is_plain_address(rollout.url):
        yield Problem(
            "rollout.url is not a plain http or https address.",
            "rollout.url=http://HOST:PORT; a key goes in the environment variable VLLM_API_KEY",
        )


def _starts_server(config: RunConfig) -> bool:
    """True if the run starts a vLLM server of its own."""
    return _uses_vllm(config) and bool(config.rollout.gpus) and not config.rollout.url


@rule("rollout-server", needs=Fact.DEVICE)
def rollout_server_on_cpu(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`rollout.gpus` is set for a run on a CPU."""
    if _starts_server(config) and config.hardware.device == "cpu":
        yield Problem("rollout.gpus needs GPUs, and this run is on a CPU.", "rollout.gpus=0 and a rollout.url")


@rule("rollout-server", needs=Fact.MACHINE)
def rollout_server_here(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """This machine lacks the GPUs or the program to start a server."""
    rollout = config.rollout
    hardware = config.hardware
    machine = facts.machine
    if machine is None or not _starts_server(config) or hardware.device == "cpu":
        return
    left = len(machine.gpus) - rollout.gpus
    if left < (hardware.processes or 1):
        fix = f"fewer rollout.gpus, a rollout.url, or {NATIVE}"
        if left > 0:
            fix = f"hardware.processes={left}"
        yield Problem(
            f"Training takes {hardware.processes or 1} of this machine's {len(machine.gpus)} GPUs, and vLLM needs "
            f"{rollout.gpus} of its own.",
            fix,
        )
    elif find_program(rollout.command) is None:
        yield Problem(
            f"There is no program {rollout.command}.",
            f"set rollout.command to the `vllm` of another environment, or run {extra_command('vllm')}",
        )


@rule("rollout-weights")
def rollout_weights(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """The trained weights cannot be sent to vLLM, as with DoRA, QAT or new tokens."""
    adapter = config.adapter
    if not _uses_vllm(config):
        return
    if adapter.has_magnitudes or adapter.tunes_prompt:
        yield Problem(f"vLLM cannot load adapter={adapter.name}.", f"adapter=lora or {NATIVE}")
    elif config.model.new_tokens:
        yield Problem("vLLM would lack model.new_tokens.", f"model.path=EXPORT of a run that added them, or {NATIVE}")
    elif config.qat.enabled:
        yield Problem("vLLM would sample without the rounding of qat.", f"qat.enabled=false or {NATIVE}")
    elif adapter.is_lora and adapter.full_modules:
        yield Problem("vLLM cannot load an adapter with whole modules.", f"adapter.full_modules=[] or {NATIVE}")
    elif adapter.is_lora and adapter.r > VLLM_LORA_RANKS[-1]:
        yield Problem(
            f"vLLM takes adapters up to rank {VLLM_LORA_RANKS[-1]}.", f"adapter.r={VLLM_LORA_RANKS[-1]} or {NATIVE}"
        )


@rule("rollout-weights", needs=Fact.DEVICE)
def rollout_weights_from_cpu(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """Full weights are to be sent from a CPU."""
    if _uses_vllm(config) and config.adapter.trains_base and config.hardware.device == "cpu":
        yield Problem("Full weights reach vLLM from a GPU, and this run has none.", f"adapter=lora or {NATIVE}")


@rule("rollout-weights", needs=Fact.MACHINE)
def rollout_weights_without_vllm(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """Full weights are to be sent, and no recent vLLM is installed here."""
    sends_weights = _uses_vllm(config) and config.adapter.trains_base and config.hardware.device != "cpu"
    if sends_weights and facts.machine and not has_recent_vllm():
        yield Problem(
            f"Sending full weights needs vLLM {'.'.join(map(str, OLDEST_VLLM))} or later in this environment.",
            f"adapter=lora, or run {extra_command('vllm')}",
        )


@rule("rollout-weights", needs=Fact.MODEL)
def rollout_weights_into_quantized(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """Full weights are to replace those of a quantized checkpoint, in a vLLM that the run starts."""
    stored = stored_quantization(facts.model)
    if stored is None:
        return
    cause = f"vLLM would hold {config.model.path} in {stored}, and cannot replace those weights with unquantized ones."
    if _starts_server(config) and config.adapter.trains_base:
        yield Problem(cause, f"adapter=lora or {NATIVE} rollout.gpus=0")
    elif config.engine.name == "trl" and config.engine.vllm.mode == "colocate":
        yield Problem(cause, "engine.vllm.mode=none")


def has_recent_vllm() -> bool:
    """True if this environment has a vLLM that is no older than `OLDEST_VLLM`."""
    try:
        numbers = re.findall(r"\d+", metadata.version("vllm"))
    except metadata.PackageNotFoundError:
        return False
    return tuple(map(int, numbers[:2])) >= OLDEST_VLLM


def _is_plain_address(url: str) -> bool:
    """True for an http or https URL with a host, and without a login, a query, a fragment or a space."""
    try:
        parts = urlsplit(url)
        has_extras = "@" in parts.netloc or parts.query or parts.fragment or any(map(str.isspace, url))
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and not has_extras
    except ValueError:
        return False
