"""A RunConfig as the arguments of TRL's config class."""

from collections.abc import Mapping
from typing import Any

from runner.config.schema import RunConfig
from runner.engines.optimizers import SCHEDULES, warmup_steps
from runner.engines.trl.choice import Choice
from runner.engines.trl.rounds import most_rounds, share_of_step
from runner.methods.grpo import GRPO
from runner.methods.online import OnlineMethod

# The engine records, evaluates and saves by itself.
FIXED = {
    "logging_strategy": "steps",
    "logging_steps": 1,
    "logging_nan_inf_filter": False,
    "disable_tqdm": True,
    "report_to": "none",
    "eval_strategy": "no",
    "save_strategy": "no",
    "remove_unused_columns": False,
    "disable_dropout": False,  # it would also zero adapter.dropout
}


def vllm_arguments(config: RunConfig) -> dict[str, Any]:
    vllm = config.engine.vllm
    by_mode: dict[str, dict[str, Any]] = {
        "server": {
            "vllm_server_base_url": vllm.server_url,
            "vllm_server_timeout": vllm.server_timeout,
            "vllm_group_port": vllm.group_port,
        },
        "colocate": {
            "vllm_gpu_memory_utilization": vllm.gpu_memory_utilization,
            "vllm_tensor_parallel_size": vllm.tensor_parallel_size,
            "vllm_enable_sleep_mode": vllm.sleep_mode,
            "vllm_max_model_length": config.data.max_length,
        },
    }
    if vllm.mode not in by_mode:
        return {}
    arguments = {"use_vllm": True, "vllm_mode": vllm.mode, **by_mode[vllm.mode]}
    if isinstance(config.rl_method, GRPO):  # our default is not TRL's
        arguments["vllm_importance_sampling_mode"] = config.rl_method.vllm_importance_sampling_mode
    return arguments


def batch_arguments(config: RunConfig, micro_batch: int) -> dict[str, int]:
    """`micro_batch` is the smallest that a step may use. A step with fewer passes skips the others."""
    method, share = config.rl_method, share_of_step(config)
    if not isinstance(method, OnlineMethod):
        passes = most_rounds(config.train.batch_size, config.hardware.world_size, micro_batch)
        return {"per_device_train_batch_size": max(micro_batch, 2), "gradient_accumulation_steps": passes}
    # TRL insists that micro-batches, if all were full, would hold whole groups.
    passes = -(-share // micro_batch)
    while passes * micro_batch * config.hardware.world_size % method.num_generations:
        passes += 1
    return {
        "per_device_train_batch_size": micro_batch,
        "per_device_eval_batch_size": micro_batch,
        "gradient_accumulation_steps": passes,
    }


def run_arguments(config: RunConfig, choice: Choice, total_steps: int, micro_batch: int) -> dict[str, Any]:
    train, dtype = config.train, config.hardware.compute_dtype
    general = {
        "output_dir": config.output_dir,
        "max_steps": total_steps,
        "seed": train.seed,
        "learning_rate": config.learning_rate,
        "lr_scheduler_type": SCHEDULES[train.schedule],
        "warmup_steps": warmup_steps(config, total_steps),
        "weight_decay": train.weight_decay,
        "adam_beta1": train.betas[0],
        "adam_beta2": train.betas[-1],
        "adam_epsilon": train.eps,
        "max_grad_norm": train.max_grad_norm,
        "use_cpu": config.hardware.device == "cpu",
        "bf16": dtype == "bf16",
        "fp16": dtype == "fp16",
        "activation_checkpointing": train.gradient_checkpointing,
        "activation_checkpointing_kwargs": {"use_reentrant": train.use_reentrant},
        "max_length": config.data.max_length if not choice.recipe.family.has_fused_head else None,
        "trust_remote_code": config.model.trust_remote_code,
        "router_aux_loss_coef": config.model.router_aux_loss_coef,
    }
    if not train.gradient_checkpointing:
        del general["activation_checkpointing_kwargs"]
    applicable = {name: value for name, value in (FIXED | general).items() if name in choice.fields}
    method = choice.recipe.arguments(config.rl_method)
    return applicable | batch_arguments(config, micro_batch) | method | vllm_arguments(config)


def make_arguments(choice: Choice, arguments: Mapping[str, Any]) -> Any:
    class OnOneDevice(choice.config_class):  # type: ignore[name-defined]
        """Trainer would otherwise spread one process over every GPU that it can see."""

        place_model_on_device = False

        @property
        def n_gpu(self) -> int:
            return min(super().n_gpu, 1)

    return OnOneDevice(**arguments)
