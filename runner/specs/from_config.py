"""Reads a config back as the frozen descriptions that components take.

The launcher and every reader of a stored run come through here, so they cannot understand a key differently.
The functions stand in the order of the fields of `ResolvedRun`.
"""

import copy
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from runner.config.migrations import FORMER_RENDERING, guess_encoding
from runner.config.plugins import serialize_plugin
from runner.config.schema import RunConfig
from runner.config.sections.compat import CompatConfig
from runner.config.sections.data import DataConfig, SourceConfig
from runner.config.sections.hardware import KERNELS, HardwareConfig, KernelsConfig
from runner.config.sections.model import AdapterConfig, ModelConfig
from runner.config.storage import changed_keys, changed_settings, convert, from_dict, walk
from runner.core.machine import Machine
from runner.methods.online import OnlineMethod
from runner.specs.data import (
    DataSpec,
    DedupePolicy,
    LengthSpec,
    OrderSpec,
    OverlongPolicy,
    PairPolicy,
    RetainSpec,
    SourceSpec,
    SplitSpec,
    TextSpec,
)
from runner.specs.engines import (
    FASTEST_ATTENTION,
    KernelsSpec,
    MicroBatchSpec,
    PackedSpec,
    RecomputeSpec,
    TrlSpec,
    TrlVllmSpec,
)
from runner.specs.frozen import FrozenMap, thaw
from runner.specs.model import AdapterSpec, ModelSource, PolicySpec, QatSpec, QuantizationSpec, VocabularySpec
from runner.specs.outputs import CardSpec, TrackingSpec, WandbSpec
from runner.specs.rendering import HistoryPolicy, RenderingSpec, TokenizerSpec
from runner.specs.rollout import NativeSamplingSpec, RewardSpec, RolloutSpec, VllmServerSpec, VllmSpec
from runner.specs.run import ResolvedRun
from runner.specs.training import (
    CadenceSpec,
    HardwareSpec,
    OptimizerSpec,
    ScheduleSpec,
    StepsSpec,
    StoppingSpec,
    StrategySpec,
)

# These shape every run, so a model card shows them at their defaults too.
ALWAYS_IN_CARD = (
    *(f"rl_method.{name}" for name in ("beta", "gamma", "loss_type", "num_generations", "temperature")),
    *(f"train.{name}" for name in ("batch_size", "lr", "schedule", "optimizer", "seed")),
    "data.max_length",
)
SAID_ELSEWHERE_IN_CARD = ("model.path", "data.path", "init_from", "rl_method.lr_full", "rl_method.lr_adapter")


def resolved_run(config: RunConfig) -> ResolvedRun:
    """Build the `ResolvedRun` of a resolved or stored config. The result shares no mutable state with the config."""
    return ResolvedRun(
        policy=policy_spec(config),
        method=copy.deepcopy(config.rl_method),
        data=data_spec(config),
        retain=retain_spec(config),
        rewards=reward_spec(config),
        rollout=rollout_spec(config),
        steps=steps_spec(config),
        optimizer=optimizer_spec(config),
        hardware=hardware_spec(config),
        strategy=strategy_spec(config),
        recompute=recompute_spec(config),
        kernels=kernels_spec(config.kernels),
        qat=qat_spec(config),
        engine=config.engine.name,
        packed=packed_spec(config),
        trl=trl_spec(config),
        plugins=tuple(FrozenMap(serialize_plugin(item)) for item in config.plugins),
        output_dir=_output_dir(config),
        cache_dir=config.cache_path,
        tracking=tracking_spec(config),
        card=card_spec(config),
        settings=FrozenMap(dataclasses.asdict(config)),
    )


def config_from_run(run: ResolvedRun) -> RunConfig:
    """Return a new `RunConfig` with the run's settings. Changing it changes nothing in the run."""
    return from_dict(thaw(run.settings), {run.method.name: type(run.method)})


# --- The model ---


def policy_spec(config: RunConfig) -> PolicySpec:
    """Return the spec of the model that the run trains."""
    hardware = config.hardware
    return PolicySpec(
        source=ModelSource(
            path=config.model.path,
            revision=config.model.revision,
            trust_remote_code=config.model.trust_remote_code,
            init_from=config.init_from,
            continues_exactly=not config.compat.unchecked_start,
        ),
        quantization=quantization_spec(config.adapter),
        adapter=adapter_spec(config.adapter),
        vocabulary=VocabularySpec(
            tokenizer=tokenizer_spec(config.model, config.compat),
            trains_unlearned_tokens=config.model.auto_tokens,
            data_is_streamed=config.data.streaming,
            vllm_loads_base=config.engine.vllm.mode != "none",
            peft_gets_sharded_rows=config.engine.name == "trl" and hardware.strategy == "zero3",
        ),
        scalar_head=config.rl_method.scalar_head,
        keep_dropout=config.model.keep_dropout,
        seed=config.train.seed,
        compute_dtype=hardware.compute_dtype,
        quant_storage=_quant_storage(config),
        copies_mapped_weights=hardware.device == "cpu" and hardware.strategy in ("ddp", "zero2"),
        fast_token_rows=config.engine.name == "packed",
        max_pixels=config.data.max_pixels,
    )


def quantization_spec(adapter: AdapterConfig) -> QuantizationSpec:
    """Return how the `adapter` section asks for the base to be quantized."""
    return QuantizationSpec(
        format=adapter.base_quantization,
        double_quant=adapter.double_quant,
        int8_threshold=adapter.int8_threshold,
        needs_gptq_base=adapter.needs_gptq_base,
        skipped_modules=tuple(adapter.full_modules),
        libraries_choose_layers=adapter.legacy_layers,
    )


def adapter_spec(adapter: AdapterConfig) -> AdapterSpec:
    """Return which weights the `adapter` section asks to train."""
    targets = None
    if adapter.target_list is not None:
        targets = tuple(adapter.target_list)
    return AdapterSpec(
        name=adapter.name,
        rank=adapter.r,
        alpha=adapter.alpha,
        dropout=adapter.dropout,
        use_rslora=adapter.use_rslora,
        targets=targets,
        experts=adapter.experts,
        full_modules=tuple(adapter.full_modules),
        libraries_choose_layers=adapter.legacy_layers,
        virtual_tokens=adapter.virtual_tokens,
        freeze=tuple(adapter.freeze),
        unfreeze=tuple(adapter.unfreeze),
        vision=adapter.vision,
    )


def tokenizer_spec(model: ModelConfig, compat: CompatConfig | None = None) -> TokenizerSpec:
    """Return the description of the tokenizer that the `model` section asks for, with the `compat` of a stored run."""
    compat = compat or CompatConfig()
    return TokenizerSpec(
        model_path=model.path,
        revision=model.revision,
        separate_path=model.separate_tokenizer,
        trust_remote_code=model.trust_remote_code,
        chat_template=model.chat_template,
        adds_template_tokens=model.auto_tokens,
        reads_processor_template=not compat.unread_images,
        eos_token=model.eos_token,
        pad_token=model.pad_token,
        new_tokens=tuple(model.new_tokens),
        markup_tokens=tuple(model.markup_tokens),
        stop_tokens=tuple(model.stop_tokens),
    )


def _quant_storage(config: RunConfig) -> str:
    """Return the dtype that holds a 4-bit weight's bytes."""
    if config.adapter.quant_storage != "auto":
        return config.adapter.quant_storage
    if config.hardware.strategy == "zero3":  # it shards tensors of the compute dtype only
        return config.hardware.compute_dtype
    return "uint8"


# --- The data ---


def data_spec(config: RunConfig) -> DataSpec:
    """Return the description of the rows that the run's method trains on."""
    data = config.data
    policies: dict[str, OverlongPolicy] = {"auto": "drop_few", "drop": "drop", "truncate": "truncate", "error": "error"}
    sources = [source_spec(source, data, config.compat, config.cache_path) for source in data.sources]
    eval_source = _eval_source_spec(data, config.compat, config.cache_path)
    if config.compat.unread_images and config.adapter.legacy_layers:  # which together mark a run of release 7463f3b
        sources = [dataclasses.replace(source, ignores_media=True) for source in sources]
        eval_source = eval_source and dataclasses.replace(eval_source, ignores_media=True)
    return DataSpec(
        sources=tuple(sources),
        eval_source=eval_source,
        has_shared_encoding=bool(data.encoding),
        row_kind=config.rl_method.row_kind,
        pairs=cast(PairPolicy, data.pairs),
        dedupe=cast(DedupePolicy, data.dedupe),
        rendering=rendering_spec(data, config.compat),
        refuses_fractional_weights=data.fractional_weights == "error",
        identity_omits=FrozenMap(FORMER_RENDERING),
        split=SplitSpec(
            eval_fraction=data.eval_fraction,
            max_eval_rows=data.max_eval_rows,
            by_exact_prompt=config.compat.exact_split,
        ),
        lengths=LengthSpec(
            max_length=data.max_length,
            max_prompt_length=data.max_prompt_length,
            reserved_tokens=config.rl_method.reserved_tokens,
            overlong=policies[data.overlong],
            overlap=data.overlap,
        ),
        order=OrderSpec(
            batch_size=config.train.batch_size,
            shuffle=data.shuffle,
            seed=config.train.seed,
            shuffle_buffer=data.shuffle_buffer,
        ),
        cache_dir=config.cache_path,
    )


def data_spec_from_keys(keys: Mapping[str, Any]) -> DataSpec:
    """Return the `DataSpec` for a mapping of `data` keys, with defaults for the rest, or refuse an invalid key."""
    return data_spec(RunConfig(data=convert(dict(keys), DataConfig, "data")))


def source_spec(
    source: SourceConfig, data: DataConfig, compat: CompatConfig | None = None, cache_dir: Path | None = None
) -> SourceSpec:
    """Return the description of one of `data.sources`, together with the keys of `data` that apply to them all.

    With the `compat` of a stored run, the source is read as that run read it.
    """
    compat = compat or CompatConfig()
    guess = None
    if compat.guess_encoding:
        guess = guess_encoding
    system = source.system
    if system is None:
        system = data.system
    return SourceSpec(
        path=source.path,
        hub_config=source.config,
        revision=source.revision,
        split=source.split,
        max_rows=data.max_rows,
        weight=source.weight,
        streaming=data.streaming,
        text=TextSpec(
            encoding=source.encoding or data.encoding,
            guess_encoding=guess,
            unit=data.text_unit,
        ),
        skip_bad_rows=data.skip_bad_rows,
        transform=source.transform,
        dataset_info=FrozenMap(source.dataset_info),
        columns=FrozenMap(source.columns),
        as_chat=source.as_chat,
        input_separator=source.input_separator,
        winner_values=tuple(source.winner_values),
        label_values=tuple(source.label_values),
        threshold=source.threshold,
        system=system,
        reads_providers=not compat.literal_chats,
        reads_feedback=not compat.unread_feedback,
        reads_images=not compat.unread_images,
        reads_class_names=not compat.unnamed_classes,
        cache_dir=cache_dir,
    )


def _eval_source_spec(data: DataConfig, compat: CompatConfig, cache_dir: Path) -> SourceSpec | None:
    """Return the spec of the evaluation source, or None if there is none. `data.max_rows` does not apply to it."""
    if data.eval_source is None:
        return None
    spec = source_spec(data.eval_source, data, compat, cache_dir)
    text = spec.text
    if data.eval_path not in (None, data.path):  # data.encoding would garble the training files
        text = dataclasses.replace(text, encoding_key="data.eval_encoding")
    return dataclasses.replace(spec, max_rows=None, text=text, is_evaluation=True)


def rendering_spec(data: DataConfig, compat: CompatConfig | None = None) -> RenderingSpec:
    """Return how the `data` section asks for chats to be rendered, with the `compat` of a stored run."""
    compat = compat or CompatConfig()
    policies: dict[str, HistoryPolicy] = {"auto": "keep_reasoning", "final": "final", "per_turn": "per_turn"}
    return RenderingSpec(
        template_arguments=FrozenMap(data.chat_template_kwargs),
        fold_system=data.fold_system,
        history=policies[data.history],
        makes_up_call_ids=not compat.literal_chats,
        max_pixels=data.max_pixels,
        train_on_prompts=data.train_on_prompts,
        mask_answer_prefix=data.mask_answer_prefix,
    )


def retain_spec(config: RunConfig) -> RetainSpec:
    """Return the description of the prompts on which the run's forgetting is measured and prevented."""
    retain, data = config.retain, config.data
    source = None
    if retain.path:
        text = TextSpec(encoding=retain.encoding, encoding_key="retain.encoding")
        source = SourceSpec(path=retain.path, text=text, skip_bad_rows=data.skip_bad_rows, cache_dir=config.cache_path)
    return RetainSpec(
        source=source,
        weight=retain.weight,
        limit=retain.limit,
        strings_as_chat=bool(data.as_chat),
        rendering=rendering_spec(data, config.compat),
        max_length=data.max_length,
    )


# --- Rewards and sampling ---


def reward_spec(config: RunConfig) -> RewardSpec:
    """Return the run's rewards. A method that samples nothing has no entries."""
    spec = RewardSpec(
        entries=(),
        compute_dtype=config.hardware.compute_dtype,
        trust_remote_code=config.model.trust_remote_code,
        cache_dir=config.cache_path,
    )
    method = config.rl_method
    if not isinstance(method, OnlineMethod):
        return spec
    verbatim = config.compat.verbatim_rewards
    return dataclasses.replace(spec, entries=tuple(method.rewards), timeout=method.reward_timeout, verbatim=verbatim)


def rollout_spec(config: RunConfig) -> RolloutSpec:
    """Return the spec of the packed engine's generator: native sampling, and vLLM if that is the backend."""
    rollout = config.rollout
    vllm = None
    if rollout.backend == "vllm":
        vllm = VllmSpec(
            url=rollout.url,
            server=vllm_server_spec(config),
            start_timeout=rollout.start_timeout,
            timeout=rollout.timeout,
            retries=rollout.retries,
        )
    native = NativeSamplingSpec(cache_gib=rollout.cache_gib, memory_gib=config.hardware.memory_gib)
    return RolloutSpec(native=native, vllm=vllm, samples_ahead=rollout.ahead)


def vllm_server_spec(config: RunConfig) -> VllmServerSpec:
    """Return the vLLM server that would sample for this config."""
    lora_rank = None
    if not config.adapter.trains_base:
        lora_rank = config.adapter.r
    return VllmServerSpec(
        command=config.rollout.command,
        extra_arguments=tuple(str(argument) for argument in config.rollout.server_args),
        first_gpu=config.hardware.processes or 1,
        gpus=config.rollout.gpus,
        compute_dtype=config.hardware.compute_dtype,
        max_length=config.data.max_length,
        trust_remote_code=config.model.trust_remote_code,
        lora_rank=lora_rank,
    )


# --- Training ---


def steps_spec(config: RunConfig) -> StepsSpec:
    """Return the size and number of the run's steps, and when it evaluates, saves and stops."""
    train = config.train
    return StepsSpec(
        batch_size=train.batch_size,
        updates_per_batch=config.rl_method.updates_per_batch,
        epochs=train.epochs,
        max_steps=train.max_steps,
        seed=train.seed,
        evaluation=CadenceSpec(every=train.eval_every, per_epoch=train.evals_per_epoch),
        saving=CadenceSpec(every=train.save_every, per_epoch=train.saves_per_epoch),
        keep_checkpoints=train.keep_checkpoints,
        pause_at=train.pause_at,
        stopping=StoppingSpec(
            keep_best=train.keep_best,
            patience=train.patience,
            max_loss=train.max_loss,
            max_loss_patience=train.max_loss_patience,
        ),
    )


def optimizer_spec(config: RunConfig) -> OptimizerSpec:
    """Return the run's optimizer, with its learning rate and schedule."""
    train = config.train
    return OptimizerSpec(
        name=train.optimizer,
        uses_torchao=config.uses_torchao_optimizer,
        learning_rate=config.learning_rate,
        lora_plus_ratio=train.lora_plus_ratio,
        schedule=ScheduleSpec(
            shape=train.schedule, warmup=train.warmup, decay=train.decay, min_lr_ratio=train.min_lr_ratio
        ),
        betas=tuple(train.betas),
        eps=train.eps,
        weight_decay=train.weight_decay,
        max_grad_norm=train.max_grad_norm,
    )


def hardware_spec(config: RunConfig) -> HardwareSpec:
    """Return the run's hardware. What an unresolved config leaves open is read as on a machine without GPUs."""
    hardware = config.hardware.resolved_on(Machine())
    return HardwareSpec(
        device=hardware.device,
        compute_dtype=config.hardware.compute_dtype,
        tf32=config.train.tf32,
        nodes=hardware.nodes,
        processes=hardware.processes or 1,
        strategy=hardware.strategy,
        cpu_offload=hardware.cpu_offload,
        context_parallel=hardware.context_parallel,
        memory_gib=config.hardware.memory_gib,
        cpus=hardware.cpus,
    )


def local_hardware_spec(machine: Machine, preferred_dtype: str) -> HardwareSpec:
    """Return the spec of one device of this machine, in `preferred_dtype` if it supports that, else its best dtype."""
    here = HardwareConfig().resolved_on(machine)
    if preferred_dtype in (here.dtypes or []):
        return HardwareSpec(device=here.device, compute_dtype=preferred_dtype)
    return HardwareSpec(device=here.device, compute_dtype=here.compute_dtype)


def strategy_spec(config: RunConfig) -> StrategySpec:
    """Return what a strategy needs in order to spread the run's model and optimizer over its processes."""
    return StrategySpec(
        hardware=hardware_spec(config),
        optimizer=optimizer_spec(config),
        loads_whole_weights=config.adapter.base_quantization != "none" or config.init_from is not None,
        reentrant=recompute_spec(config).is_reentrant,
        scalar_head=config.rl_method.scalar_head,
    )


def recompute_spec(config: RunConfig) -> RecomputeSpec:
    """Return the run's gradient checkpointing. Where no number of layers was chosen, all are recomputed."""
    train = config.train
    layers = None
    if config.chooses_recomputed_layers:
        layers = _number_or_none(train.recomputed_layers)
    return RecomputeSpec(enabled=train.gradient_checkpointing, layers=layers, reentrant=train.use_reentrant)


def kernels_spec(kernels: KernelsConfig) -> KernelsSpec:
    """Return the kernels that the `kernels` section requires and switches off."""
    return KernelsSpec(
        names=KERNELS,
        required=frozenset(name for name in KERNELS if kernels.mode(name) == "on"),
        switched_off=frozenset(name for name in KERNELS if kernels.mode(name) == "off"),
        allows_experts_kernel=kernels.all != "off",
    )


def qat_spec(config: RunConfig) -> QatSpec | None:
    """Return the run's quantization-aware training, or None if it has none."""
    qat = config.qat
    if not qat.enabled:
        return None
    return QatSpec(
        start_step=qat.start_step, weights=qat.weights, activations=qat.activations, group_size=qat.group_size
    )


# --- The engines ---


def packed_spec(config: RunConfig) -> PackedSpec:
    """Return how the packed engine would run this config."""
    train = config.train
    held_tokens = 0
    if config.holds_packs and isinstance(train.held_tokens, int):
        held_tokens = train.held_tokens

    attention = config.model.attention
    if attention == "auto" and config.model.keep_dropout:  # FlexAttention has no dropout
        attention = "sdpa"
    elif attention == "auto":
        attention = FASTEST_ATTENTION

    return PackedSpec(
        pack_tokens=_number_or_none(train.pack_tokens),
        held_tokens=held_tokens,
        shrinks_packs=bool(train.shrink_packs),
        attention=attention,
        router_aux_loss_coef=config.model.router_aux_loss_coef,
        precompute_reference=config.precompute_reference,
    )


def trl_spec(config: RunConfig) -> TrlSpec:
    """Return how the TRL engine would run this config."""
    vllm = None
    if config.engine.vllm.mode != "none":
        vllm = TrlVllmSpec(**dataclasses.asdict(config.engine.vllm))
    attention = config.model.attention
    return TrlSpec(
        trainer_class=config.engine.trainer_cls,
        extra_arguments=FrozenMap(config.engine.args),
        changed_train_keys=tuple(changed_keys(config.train, "betas", "eps", "min_lr_ratio")),
        output_dir=_output_dir(config),
        seed=config.train.seed,
        hardware=hardware_spec(config),
        optimizer=optimizer_spec(config),
        micro_batches=micro_batch_spec(config),
        recompute=recompute_spec(config),
        vllm=vllm,
        max_length=config.data.max_length,
        attention={"auto": None, "flash": "flash_attention_2"}.get(attention, attention),
        router_aux_loss_coef=config.model.router_aux_loss_coef,
        trust_remote_code=config.model.trust_remote_code,
    )


def micro_batch_spec(config: RunConfig) -> MicroBatchSpec:
    """Return how the TRL engine divides a step into forward passes."""
    method = config.rl_method
    group_size = None
    if isinstance(method, OnlineMethod):
        group_size = method.num_generations
    min_rows = 1
    if method.has_statistic:  # TRL's KTO does not estimate its KL from one row
        min_rows = 2
    return MicroBatchSpec(
        batch_size=config.train.batch_size,
        processes=config.hardware.world_size,
        group_size=group_size,
        fixed_rows=config.engine.micro_batch,
        max_tokens=_number_or_none(config.train.pack_tokens),
        min_rows=min_rows,
    )


def _number_or_none(value: int | str) -> int | None:
    """Return the value if it is an integer, or None for a keyword such as `auto`."""
    if isinstance(value, int):
        return value
    return None


# --- Outputs ---


def _output_dir(config: RunConfig) -> Path:
    """Return the run folder, or the working folder for a config without one, as of a model that no run saved."""
    return Path(config.output_dir or ".")


def tracking_spec(config: RunConfig) -> TrackingSpec:
    """Return the built-in trackers that the config turns on."""
    section = config.wandb
    if section.mode == "disabled":
        return TrackingSpec(tensorboard=config.tensorboard)
    wandb = WandbSpec(
        mode=section.mode,
        project=section.project,
        entity=section.entity,
        name=section.name,
        group=section.group,
        tags=tuple(section.tags),
        timeout=section.timeout,
    )
    return TrackingSpec(wandb=wandb, tensorboard=config.tensorboard)


def card_spec(config: RunConfig) -> CardSpec:
    """Return what a model card says of the run."""
    method = config.rl_method
    return CardSpec(
        policy=policy_spec(config),
        method_name=method.name,
        answers_prompts=method.row_kind != "text" and not method.scalar_head,
        data_paths=tuple(source.path for source in config.data.sources),
        template_arguments=FrozenMap(config.data.chat_template_kwargs),
        stopping=steps_spec(config).stopping,
        settings=FrozenMap(_card_settings(config)),
    )


def _card_settings(config: RunConfig) -> dict[str, Any]:
    """Return the settings for a model card by section: the main keys, and other training keys not at their default."""
    always_shown = list(ALWAYS_IN_CARD)
    if config.train.max_steps is None:
        always_shown.append("train.epochs")
    else:
        always_shown.append("train.max_steps")
    if config.adapter.is_lora:
        always_shown += ["adapter.r", "adapter.alpha"]

    changed = changed_settings(config)
    incidental = tuple(f"{key}." for key, field, _ in walk(config) if field.metadata.get("incidental"))
    settings: dict[str, Any] = {}
    for key, _, value in walk(config):
        section, _, name = key.rpartition(".")
        if dataclasses.is_dataclass(value) or "." in section:
            continue
        if key in SAID_ELSEWHERE_IN_CARD or f"{key}.".startswith(incidental):
            continue
        if not section:
            if name in changed:
                settings[name] = changed[name]
        elif name in changed.get(section, {}):
            settings.setdefault(section, {})[name] = changed[section][name]
        elif key in always_shown:
            settings.setdefault(section, {})[name] = value
    return settings
