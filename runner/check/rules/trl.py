"""Rules on the TRL engine and its keys."""

from collections.abc import Callable, Iterator
from functools import wraps
from importlib.util import find_spec
from typing import Any

from runner.check.rules.base import Fact, rule
from runner.check.rules.model import has_position_table
from runner.check.rules.values import without_effect
from runner.config.rule import Check, Facts, Problem
from runner.config.schema import RunConfig
from runner.config.sections.engine import VLLM_KEYS
from runner.config.storage import changed_keys
from runner.core.installation import extra_command, install_command
from runner.engines.trl.recipes import nearest_recipe
from runner.methods.online import OnlineMethod
from runner.methods.registry import METHODS
from runner.specs.from_config import trl_spec

TRL_SAMPLING = {"top_k", "min_p", "repetition_penalty", "generation_kwargs", "cache_implementation"}
VLLM_OFF = "engine.vllm.mode=none"


def on_trl(check: Callable[[RunConfig, Facts], Iterator[Problem]]) -> Check:
    """Decorate a check so that it runs only with `engine=trl`."""

    @wraps(check)
    def guarded(config: RunConfig, facts: Facts) -> Iterator[Problem]:
        """Yield the check's problems, if the engine is TRL's."""
        if config.engine.name == "trl":
            yield from check(config, facts)

    return guarded


@rule("needs-trl-engine")
def needs_trl_engine(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """The packed engine is combined with a feature of the TRL engine: prompt tuning or a key such as `engine.vllm`."""
    if config.engine.name == "trl":
        return
    for name in changed_keys(config.engine, "micro_batch", "trainer_cls", "args", "vllm"):
        key = f"engine.{name}"
        fix = f"engine=trl, or remove {key}"
        if name == "micro_batch":
            fix += ", and size the passes with train.pack_tokens"
        yield Problem(f"{key} is the TRL engine's.", fix, key)
    if config.adapter.tunes_prompt:
        yield Problem("A pack has no place for prompt tuning's virtual tokens.", "engine=trl or adapter=lora")


@rule("needs-packed-engine")
@on_trl
def needs_packed_engine(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`engine=trl` is combined with a feature of the packed engine: context parallelism,
    `precompute_reference`, `retain.weight` or a reward model's router loss.
    """
    recipe = nearest_recipe(config.rl_method)
    if config.hardware.context_parallel > 1:
        yield Problem("Only the packed engine splits a row.", "engine=packed or hardware.context_parallel=1")
    if config.precompute_reference:
        yield Problem(
            "The reference cache is the packed engine's; TRL scores the reference in every step.",
            "engine=packed or precompute_reference=false",
        )
    if config.retain.weight:
        yield Problem("TRL's trainers have no loss on retained prompts.", "engine=packed or retain.weight=0")
    if config.model.router_aux_loss_coef and recipe and not recipe.family.has_router_loss:
        yield Problem(
            f"TRL's {recipe.family.name}Trainer has no router loss.", "engine=packed or model.router_aux_loss_coef=0"
        )


@rule("trl-adapter")
@on_trl
def trl_adapter(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """Prompt tuning is combined with FSDP, ZeRO-3 or a method that does not support it, or TRL would ignore
    an adapter on the output head.
    """
    method = config.rl_method
    recipe = nearest_recipe(method)
    if config.adapter.tunes_prompt and config.hardware.strategy in ("fsdp", "zero3"):
        yield Problem(
            "peft saves a tuned prompt by running its module on one process, which sharded weights do not allow.",
            "hardware.strategy=zero2, hardware.strategy=ddp or adapter=lora",
        )
    if recipe is None:
        return
    if config.adapter.tunes_prompt and not recipe.family.takes_virtual_tokens:
        recipes = {name: nearest_recipe(kind()) for name, kind in METHODS.items()}
        able = [name for name, other in recipes.items() if other and other.family.takes_virtual_tokens]
        yield Problem(
            f"TRL's {recipe.family.name}Trainer would score the wrong positions after prompt tuning's virtual tokens.",
            f"adapter=lora, or one of rl_method={', '.join(able)}",
        )
    if any("lm_head" in str(target) for target in config.adapter.target_list or []) and recipe.family.has_fused_head:
        yield Problem(
            f"For rl_method={method.name}, TRL reads the head's weight directly and would miss an adapter on it.",
            "engine=packed, or remove lm_head from adapter.targets",
        )


@rule("trl-micro-batch")
@on_trl
def trl_micro_batch(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """On the TRL engine, KTO has a micro-batch of 1, or `train.pack_tokens` is too small for two padded sequences."""
    if config.rl_method.has_statistic and config.engine.micro_batch == 1:
        yield Problem("TRL estimates KTO's KL within a micro-batch, and refuses one row.", "engine.micro_batch=2")


@rule("trl-micro-batch", needs=Fact.DATA)
@on_trl
def trl_pack_too_small(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`train.pack_tokens` cannot hold two of the longest sequence."""
    if facts.longest_sequence is None or config.rl_method.row_kind not in ("pairs", "labels"):
        return
    budget = config.train.pack_tokens
    needed = 2 * facts.longest_sequence
    if config.engine.micro_batch is None and isinstance(budget, int) and budget < needed:
        yield Problem(
            f"train.pack_tokens={budget} is too small: TRL pads two sequences to the longest, which takes {needed}.",
            f"train.pack_tokens={needed}, train.pack_tokens=auto or a smaller data.max_length",
        )


@rule("micro-batch-overrules", warns=True)
@on_trl
def micro_batch_overrules(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`train.pack_tokens` is set together with `engine.micro_batch`, which takes precedence."""
    if config.engine.micro_batch is not None:
        why = "beside engine.micro_batch"
        yield from without_effect("train.", config.train, ["pack_tokens"], why, "engine.micro_batch=null")


@rule("trl-attention")
@on_trl
def trl_attention(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """FlashAttention is chosen without a suitable GPU, a 16-bit dtype or the `flash-attn` package, or SDPA is
    chosen for a model whose attention needs soft-capping.
    """
    if config.model.attention == "flash" and config.hardware.dtype == "fp32":
        yield Problem("FlashAttention needs bf16 or fp16.", "hardware.dtype=auto or model.attention=auto")


@rule("trl-attention", needs=Fact.DEVICE)
@on_trl
def flash_on_cpu(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """FlashAttention is asked for on a CPU."""
    if config.model.attention == "flash" and config.hardware.device == "cpu":
        yield Problem("FlashAttention needs a GPU.", "model.attention=auto")


@rule("trl-attention", needs=Fact.MACHINE)
@on_trl
def flash_unavailable_here(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """This machine's GPUs are too old for FlashAttention, or it is not installed."""
    machine = facts.machine
    if machine is None or config.model.attention != "flash" or config.hardware.device == "cpu":
        return
    if machine.gpus and not machine.gpu_has_bf16:
        yield Problem("FlashAttention needs an Ampere GPU or a later one.", "model.attention=auto")
    elif find_spec("flash_attn") is None:
        install = install_command("--no-build-isolation", "flash-attn")
        yield Problem("FlashAttention is not installed.", f"model.attention=auto, or run {install}")


@rule("trl-attention", needs=Fact.MODEL)
@on_trl
def sdpa_drops_soft_capping(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """SDPA is asked for on a model that soft-caps its attention."""
    if config.model.attention == "sdpa" and (facts.model or {}).get("attn_logit_softcapping"):
        yield Problem("transformers' SDPA ignores this model's soft-capping of attention.", "model.attention=auto")


@rule("trl-left-padding", needs=Fact.MODEL, warns=True)
@on_trl
def trl_left_padding(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """An online method runs on the TRL engine with a model whose positions are learned, as in GPT-2."""
    if isinstance(config.rl_method, OnlineMethod) and has_position_table(facts):
        yield Problem(
            "TRL pads prompts on the left and scores them without position ids, so a model with learned positions "
            "may be trained at other positions than it sampled at.",
            "engine=packed",
        )


@rule("trl-tools")
@on_trl
def trl_tools(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """On the TRL engine, tools are combined with a trainer other than GRPO's, sharded weights, vLLM or TRL's
    own sampling arguments.
    """
    method = config.rl_method
    recipe = nearest_recipe(method)
    if not (isinstance(method, OnlineMethod) and method.has_tools):
        return
    if not (recipe and recipe.family.takes_episodes):
        yield Problem(f"TRL's trainer for rl_method={method.name} cannot be given episodes.", "engine=packed")
    if config.hardware.strategy in ("fsdp", "zero3") or config.engine.vllm.mode != "none":
        yield Problem("This engine plays episodes on each process's own, whole copy of the policy.", "engine=packed")
    for name in sorted(config.engine.args.keys() & TRL_SAMPLING):
        key = f"engine.args.{name}"
        yield Problem(f"Episodes with tools are not sampled by TRL, so {key} has no effect.", f"remove {key}", key)


@rule("vllm")
@on_trl
def vllm(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """TRL's vLLM mode cannot work: the method does not sample, the hardware or strategy is unsuitable, vLLM
    is not installed, or an `engine.vllm` key belongs to another mode.
    """
    settings = config.engine.vllm
    for mode, keys in VLLM_KEYS.items():
        if mode != settings.mode:
            why = f"with engine.vllm.mode={settings.mode}"
            yield from without_effect("engine.vllm.", settings, list(keys), why, f"engine.vllm.mode={mode}")
    if settings.mode == "none":
        return
    if not isinstance(config.rl_method, OnlineMethod):
        yield Problem(f"rl_method={config.rl_method.name} samples nothing, so vLLM has no work.", VLLM_OFF)
    elif config.hardware.strategy == "fsdp":
        yield Problem("TRL cannot gather this engine's FSDP shards for vLLM.", f"hardware.strategy=zero3 or {VLLM_OFF}")


def _samples_on_vllm(config: RunConfig) -> bool:
    """True if TRL samples on vLLM in this run."""
    return config.engine.vllm.mode != "none" and isinstance(config.rl_method, OnlineMethod)


@rule("vllm", needs=Fact.DEVICE)
@on_trl
def vllm_on_cpu(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """TRL's vLLM mode is set for a run on a CPU."""
    if _samples_on_vllm(config) and config.hardware.device == "cpu":
        yield Problem("TRL hands vLLM the weights on a GPU, and this run has none.", VLLM_OFF)


@rule("vllm", needs=Fact.PROCESSES)
@on_trl
def vllm_tensor_parallel(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """vLLM's tensor-parallel groups do not divide the processes."""
    hardware = config.hardware
    size = config.engine.vllm.tensor_parallel_size
    if (
        _samples_on_vllm(config)
        and hardware.device != "cpu"
        and hardware.processes
        and hardware.world_size % max(size, 1)
    ):
        yield Problem(
            f"engine.vllm.tensor_parallel_size={size} does not divide the {hardware.world_size} processes.",
            "engine.vllm.tensor_parallel_size=1",
        )


@rule("vllm", needs=Fact.MACHINE)
@on_trl
def vllm_missing(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """vLLM is not installed here."""
    if _samples_on_vllm(config) and config.hardware.device != "cpu" and facts.machine and find_spec("vllm") is None:
        yield Problem("vLLM is not installed.", f"{VLLM_OFF}, or run {extra_command('vllm')}")


@rule("trl-trainer", needs=Fact.MODEL)
@on_trl
def trl_trainer(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """A custom trainer class cannot be loaded, does not extend the method's trainer, or overrides code that
    would never run.
    """
    if facts.model is None:  # importing TRL takes seconds, so this waits until the fast rules have passed
        return
    from runner.engines.trl.choice import Unsupported

    try:
        _choose_trainer(config)
    except Unsupported as error:
        yield Problem(error.reason, error.fix)


@rule("trl-arguments", needs=Fact.MODEL)
@on_trl
def trl_arguments(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """An entry of `engine.args` is unknown to TRL, is rejected by TRL, is set by Espalier itself, or would be
    ignored.
    """
    if facts.model is None:
        return
    from runner.engines.trl.choice import Unsupported
    from runner.engines.trl.extra_arguments import argument_problems

    try:
        choice = _choose_trainer(config)
    except Unsupported:
        return
    from_plugins = {name: value for plugin in config.plugins for name, value in plugin.trainer_arguments().items()}
    for problem in argument_problems(trl_spec(config), config.rl_method, choice, from_plugins | config.engine.args):
        yield Problem(problem.reason, problem.fix)


def _choose_trainer(config: RunConfig) -> Any:
    """Return the engine's `Choice` of classes for this run, or raise `Unsupported`. It imports TRL."""
    from runner.engines.trl.choice import choose_trainer

    supplied = (plugin.trainer_class() for plugin in config.plugins)
    from_plugin = next(filter(None, supplied), None)
    return choose_trainer(config.rl_method, config.engine.trainer_cls, from_plugin)
