"""Translates a run's settings into the arguments of TRL's config class."""

import math
from collections.abc import Mapping
from typing import Any

from runner.engines.schedule import SCHEDULES, phase_steps, scheduler_arguments
from runner.engines.trl.choice import Choice
from runner.engines.trl.rounds import local_batch_size, max_rounds_per_step
from runner.methods.base import Method
from runner.methods.grpo import GRPO
from runner.specs.engines import MicroBatchSpec, TrlSpec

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


def vllm_arguments(spec: TrlSpec, method: Method) -> dict[str, Any]:
    """Return the arguments that make TRL sample on vLLM, or none if the policy samples by itself."""
    vllm = spec.vllm
    if vllm is None:
        return {}
    arguments: dict[str, Any] = {"use_vllm": True, "vllm_mode": vllm.mode}
    if vllm.mode == "server":
        arguments |= {
            "vllm_server_base_url": vllm.server_url,
            "vllm_server_timeout": vllm.server_timeout,
            "vllm_group_port": vllm.group_port,
        }
    else:
        arguments |= {
            "vllm_gpu_memory_utilization": vllm.gpu_memory_utilization,
            "vllm_tensor_parallel_size": vllm.tensor_parallel_size,
            "vllm_enable_sleep_mode": vllm.sleep_mode,
            "vllm_max_model_length": spec.max_length,
        }
    if isinstance(method, GRPO):  # our default is not TRL's
        arguments["vllm_importance_sampling_mode"] = method.vllm_importance_sampling_mode
    return arguments


def batch_arguments(spec: MicroBatchSpec, micro_batch: int) -> dict[str, int]:
    """Return TRL's arguments for the per-device batch size and the gradient accumulation steps.

    `micro_batch` is the smallest micro-batch size that a step may use, so the accumulation steps are an upper bound.
    A step that needs fewer forward and backward passes skips the remaining ones. Only lists of answers can need
    more, which `JobTrainer` then runs itself.
    """
    if spec.group_size is None:
        passes = max_rounds_per_step(spec.batch_size, spec.processes, micro_batch)
        return {"per_device_train_batch_size": max(micro_batch, 2), "gradient_accumulation_steps": passes}
    # TRL insists that micro-batches, if all were full, would hold whole groups.
    passes = math.ceil(local_batch_size(spec) / micro_batch)
    while passes * micro_batch * spec.processes % spec.group_size:
        passes += 1
    return {
        "per_device_train_batch_size": micro_batch,
        "per_device_eval_batch_size": micro_batch,
        "gradient_accumulation_steps": passes,
    }


def run_arguments(spec: TrlSpec, method: Method, choice: Choice, total_steps: int, micro_batch: int) -> dict[str, Any]:
    """Return every argument of the chosen config class that the engine sets itself."""
    optimizer = spec.optimizer
    general = {
        "output_dir": str(spec.output_dir),
        "max_steps": total_steps,
        "seed": spec.seed,
        "learning_rate": optimizer.learning_rate,
        "lr_scheduler_type": SCHEDULES[optimizer.schedule.shape],
        "warmup_steps": phase_steps(optimizer.schedule.warmup, total_steps),
        "lr_scheduler_kwargs": scheduler_arguments(optimizer.schedule, total_steps),
        "weight_decay": optimizer.weight_decay,
        "adam_beta1": optimizer.betas[0],
        "adam_beta2": optimizer.betas[-1],
        "adam_epsilon": optimizer.eps,
        "max_grad_norm": optimizer.max_grad_norm,
        "use_cpu": spec.hardware.device == "cpu",
        "bf16": spec.hardware.compute_dtype == "bf16",
        "fp16": spec.hardware.compute_dtype == "fp16",
        "activation_checkpointing": spec.recompute.enabled,
        "max_length": spec.max_length,
        "trust_remote_code": spec.trust_remote_code,
        "router_aux_loss_coef": spec.router_aux_loss_coef,
    }
    if choice.recipe.family.has_fused_head:
        general["max_length"] = None
    if spec.recompute.enabled:
        general["activation_checkpointing_kwargs"] = {"use_reentrant": spec.recompute.reentrant}

    arguments = {name: value for name, value in (FIXED | general).items() if name in choice.fields}
    arguments |= batch_arguments(spec.micro_batches, micro_batch)
    arguments |= choice.recipe.arguments(method)
    return arguments | vllm_arguments(spec, method)


def make_arguments(choice: Choice, arguments: Mapping[str, Any]) -> Any:
    """Return an instance of the chosen config class, which keeps each process on its own device."""

    class OnOneDevice(choice.config_class):  # type: ignore[name-defined]
        """A config with at most one GPU, since Trainer would otherwise spread one process over all that it sees."""

        place_model_on_device = False

        @property
        def n_gpu(self) -> int:
            """The number of GPUs that this process uses, which is at most 1."""
            return min(super().n_gpu, 1)

    return OnOneDevice(**arguments)
