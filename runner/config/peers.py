"""Maps the keys of Axolotl, TRL and LLaMA-Factory to ours, for `convert` and for the hints on unknown keys."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

AXOLOTL = "Axolotl"
TRL = "TRL"
LLAMA_FACTORY = "LLaMA-Factory"

# The keys whose values carry over as they are, by the tools that have them. Of two for one of ours, the later wins.
_RENAMED: dict[tuple[str, ...], dict[str, str]] = {
    (AXOLOTL,): {
        "base_model": "model.path",
        "revision_of_model": "model.revision",
        "tokens": "model.new_tokens",
        "eot_tokens": "model.stop_tokens",
        "peft_use_rslora": "adapter.use_rslora",
        "lora_model_dir": "init_from",
        "cosine_min_lr_ratio": "train.min_lr_ratio",
        "num_epochs": "train.epochs",
        "evals_per_epoch": "train.evals_per_epoch",
        "saves_per_epoch": "train.saves_per_epoch",
        "early_stopping_patience": "train.patience",
        "loss_watchdog_threshold": "train.max_loss",
        "loss_watchdog_patience": "train.max_loss_patience",
        "sequence_len": "data.max_length",
        "train_on_inputs": "data.train_on_prompts",
        "val_set_size": "data.eval_fraction",
        "orpo_alpha": "rl_method.beta",
        "dpo_beta": "rl_method.beta",
        "rl_beta": "rl_method.beta",  # the last of these three wins
        "cpo_alpha": "rl_method.cpo_alpha",
        "dpo_loss_type": "rl_method.loss_type",
        "dpo_loss_weights": "rl_method.loss_weights",
        "kto_desirable_weight": "rl_method.desirable_weight",
        "kto_undesirable_weight": "rl_method.undesirable_weight",
        "use_tensorboard": "tensorboard",
        "wandb_name": "wandb.name",
        "wandb_mode": "wandb.mode",
    },
    (TRL,): {
        "chat_template_path": "model.chat_template",
        "chat_template": "model.chat_template",
        "tokenizer_name_or_path": "model.tokenizer",
        "eos_token": "model.eos_token",
        "pad_token": "model.pad_token",
        "system_prompt": "data.system",
        "teacher_model_name_or_path": "rl_method.teacher",
        "dataset_streaming": "data.streaming",
    },
    (LLAMA_FACTORY,): {
        "lora_rank": "adapter.r",
        "moe_aux_loss_coef": "model.router_aux_loss_coef",
        "cutoff_len": "data.max_length",
        "max_samples": "data.max_rows",
        "train_on_prompt": "data.train_on_prompts",
        "pref_beta": "rl_method.beta",
        "kto_chosen_weight": "rl_method.desirable_weight",
        "kto_rejected_weight": "rl_method.undesirable_weight",
        "early_stopping_steps": "train.patience",
    },
    (AXOLOTL, TRL): {
        "lora_r": "adapter.r",
        "lora_modules_to_save": "adapter.full_modules",
        "chat_template_kwargs": "data.chat_template_kwargs",
        "rpo_alpha": "rl_method.rpo_alpha",
        "center_rewards_coefficient": "rl_method.center_rewards_coefficient",
        "precompute_ref_log_probs": "precompute_reference",
        "wandb_project": "wandb.project",
        "wandb_entity": "wandb.entity",
    },
    (AXOLOTL, LLAMA_FACTORY): {
        "loraplus_lr_ratio": "train.lora_plus_ratio",
        "dpo_label_smoothing": "rl_method.label_smoothing",
    },
    (TRL, LLAMA_FACTORY): {
        "model_name_or_path": "model.path",
        "use_rslora": "adapter.use_rslora",
        "num_train_epochs": "train.epochs",
        "run_name": "wandb.name",
    },
    (AXOLOTL, TRL, LLAMA_FACTORY): {
        "model_revision": "model.revision",
        "trust_remote_code": "model.trust_remote_code",
        "lora_alpha": "adapter.alpha",
        "lora_dropout": "adapter.dropout",
        "simpo_gamma": "rl_method.gamma",
        "learning_rate": "train.lr",
        "weight_decay": "train.weight_decay",
        "adam_epsilon": "train.eps",
        "max_grad_norm": "train.max_grad_norm",
        "max_steps": "train.max_steps",
        "seed": "train.seed",
        "eval_steps": "train.eval_every",
        "save_steps": "train.save_every",
        "save_total_limit": "train.keep_checkpoints",
        "load_best_model_at_end": "train.keep_best",
        "streaming": "data.streaming",
        "output_dir": "output_dir",
    },
}

# Ours, for the keys whose values have to be worked out, and for those of tools that `convert` does not read.
_RELATED = {
    "model.path": "model_name pretrained_model_name_or_path",
    "model.chat_template": "chat_template_jinja template",
    "model.new_tokens": "add_tokens add_special_tokens",
    "init_from": "adapter_name_or_path",
    "model.eos_token": "special_tokens",
    "model.attention": "attn_implementation flash_attention flash_attn sdp_attention flex_attention",
    "adapter": "finetuning_type use_peft peft_config",
    "adapter=qlora": "load_in_4bit quantization_bit",
    "adapter=lora8bit": "load_in_8bit",
    "adapter=dora": "peft_use_dora use_dora",
    "adapter.r": "rank",
    "adapter.targets": "lora_target_modules lora_target_linear lora_target target_modules",
    "adapter.experts": "lora_target_parameters target_parameters",
    "adapter.full_modules": "modules_to_save additional_target",
    "adapter.unfreeze": "unfrozen_parameters freeze_trainable_layers freeze_trainable_modules freeze_extra_modules",
    "adapter.vision": "freeze_mm_modules freeze_vision_tower freeze_multi_modal_projector",
    "adapter.double_quant": "bnb_4bit_use_double_quant use_bnb_nested_quant double_quantization",
    "rl_method": "rl stage method pref_loss",
    "rl_method.rpo_alpha": "pref_ftx",
    "rl_method.beta": "kl_coef",
    "rl_method.rewards": "reward_funcs reward_model_name_or_path",
    "data.path": "datasets dataset dataset_dir dataset_name train_dataset train_file data_files pretraining_dataset",
    "data.config": "dataset_config",
    "data.split": "dataset_train_split",
    "data.eval_split": "dataset_test_split",
    "data.system": "default_system_message default_system",
    "data.dedupe": "dataset_exact_deduplication",
    "data.eval_path": "test_datasets eval_dataset",
    "data.eval_fraction": "val_size test_size test_split_size",
    "data.max_length": "max_seq_length max_seq_len seq_len",
    "data.max_pixels": "image_size image_max_pixels",
    "data.mix": "mix_strategy interleave_probs",
    "data.shuffle": "disable_shuffling shuffle_dataset",
    "data.shuffle_buffer": "buffer_size",
    "data.overlong": "excess_length_strategy",
    "data.train_on_prompts": "completion_only_loss assistant_only_loss",
    "train.batch_size": "micro_batch_size gradient_accumulation_steps per_device_train_batch_size",
    "train.schedule": "lr_scheduler lr_scheduler_type scheduler",
    "train.warmup": "warmup_steps warmup_ratio",
    "train.decay": "num_decay_steps decay_steps decay_ratio",
    "train.optimizer": "optim",
    "train.betas": "adam_beta1 adam_beta2",
    "train.min_lr_ratio": "min_lr min_lr_rate",
    "train.tf32": "tf32",
    "train.gradient_checkpointing": "activation_checkpointing disable_gradient_checkpointing",
    "train.use_reentrant": "gradient_checkpointing_kwargs",
    "hardware.dtype": "bf16 pure_bf16 fp16 torch_dtype mixed_precision",
    "hardware.strategy": "fsdp fsdp_config deepspeed",
    "hardware.processes": "num_processes nproc_per_node num_gpus gpus",
    "hardware.context_parallel": "context_parallel_size sequence_parallel_degree",
    "output_dir": "resume_from_checkpoint",
    "wandb.mode": "report_to use_wandb",
}
# Our key for each key of a peer.
OURS = {key: ours for renamed in _RENAMED.values() for key, ours in renamed.items()}
OURS |= {key: ours for ours, keys in _RELATED.items() for key in keys.split()}

# What differs beyond the name.
REMARKS = {
    "train.batch_size": "It counts the rows of a whole step: micro batch x accumulation x GPUs.",
    "adapter.vision": "True trains the tower and the projector, which are frozen by default.",
    "data.max_pixels": "It limits width x height.",
    "train.betas": "It takes both, as in 'train.betas=[0.9,0.95]'.",
    "output_dir": "Repeating a command with the same one resumes the run.",
}

# Patterns of keys that do not change what is learned, by why there is nothing to set.
NOT_NEEDED = {
    "rows are always packed, without padding": (
        "*sample_packing* packing padding_free pad_to_sequence_len pad_to_multiple_of batch_flattening multipack_* "
        "neat_packing pretrain_multipack_* group_by_length eval_batch_size per_device_eval_batch_size "
        "auto_find_batch_size eval_packing packing_strategy length_column_name precompute_ref_batch_size "
        "eval_accumulation_steps"
    ),
    "attention and kernels are chosen for the model and the hardware": (
        "attn_implementation *_attention flash_attn_* flash_optimum flex_attn_* *_attn_impl fused_* liger_* use_liger* "
        "unsloth_* use_unsloth lora_*_kernel *cut_cross_entropy chunked_cross_entropy* tiled_mlp* use_kernels "
        "use_scattermoe use_sonicmoe experts_implementation moe_kernel* torch_compile* ring_attn_func heads_k_stride "
        "dpo_use_logits_to_keep dpo_use_liger_kernel dpo_padding_free llama4_linearized_experts "
        "use_logits_to_keep use_cache cache_implementation *transformers_continuous_batching* use_transformers_paged "
        "sdpa_varlen moe_bnb_fast moe_dequant_chunk_size flash_attn enable_liger_kernel use_unsloth_gc use_v1_kernels "
        "use_reentrant_gc use_kv_cache upcast_layernorm upcast_lmhead_output dynamo_* fp16_opt_level "
        "half_precision_backend"
    ),
    "every step goes to metrics.jsonl, and from there to wandb, TensorBoard or a plugin's tracker": (
        "logging_* wandb_* *mlflow* *comet* *swanlab* trackio_* use_trackio *otel* profiler_* debug include_tkps "
        "include_tokens_per_second log_completions num_completions_to_print dpo_generate_during_eval log_* "
        "disable_tqdm include_num_input_tokens_seen skip_memory_metrics generate_during_eval plot_loss "
        "include_effective_tokens_per_second print_param_status enable_torch_profiler profile_modules"
    ),
    "the run's own evaluation is its loss; `compare` shows answers and runs benchmarks": (
        "eval_table_size eval_max_new_tokens do_causal_lm_eval eval_causal_lm_metrics do_bench_eval bench_* lm_eval_* "
        "generate_samples num_generation_samples generation_max_new_tokens generation_temperature generation_top_? "
        "generation_prompt_ratio generation_do_sample eval_sequence_len prediction_loss_only eval_on_start "
        "eval_delay do_train do_eval bf16_full_eval fp16_full_eval do_predict predict_with_generate compute_accuracy "
        "eval_num_beams eval_on_each_dataset eval_do_concat_batches include_for_metrics include_inputs_for_metrics"
    ),
    "the classes come from the model's own config": (
        "model_type type_of_model tokenizer_type cls_model_config is_*_derived_model lora_fan_in_fan_out "
        "tokenizer_use_fast tokenizer_legacy tokenizer_save_jinja_files use_mamba_kernels lora_task_type "
        "processor_type is_multimodal use_fast_tokenizer"
    ),
    "data is tokenized once, and cached": (
        "dataset_prepared_path dataset_processes dataset_num_proc dataset_keep_in_memory dataloader_num_workers "
        "dataloader_pin_memory dataloader_prefetch_factor remove_unused_columns skip_prepare_dataset "
        "push_dataset_to_hub dataloader_persistent_workers dataloader_in_order "
        "num_dataset_shards_to_save preprocessing_num_workers streaming_multipack_buffer_size ds_type "
        "preprocess_shards overwrite_cache preprocessing_batch_size tokenized_path data_shared_file_system "
        "no_remove_unused_columns label_names"
    ),
    "loading and the processes are arranged for you": (
        "ddp ddp_* local_rank world_size device device_map low_cpu_mem_usage lora_on_cpu gpu_memory_limit max_memory "
        "experimental_skip_move_to_device qlora_sharded_model_loading embeddings_skip_upcast gc_steps gc_collect_steps "
        "torch_empty_cache_steps use_ray ray_run_name resources_per_worker fsdp_version fsdp_final_state_dict_type "
        "gptq_disable_exllama deepcompile strict torchdistx_path full_finetune ignore_bias_buffers "
        "ds3_gather_for_generation main_process_* machine_rank ray_init_kwargs ray_storage_path placement_strategy "
        "master_addr master_port offload_folder quantization_device_map fsdp_transformer_layer_cls_to_wrap "
        "multi_gpu gpu_ids num_cpu_threads_per_process"
    ),
    "a checkpoint is whole and in safetensors, and repeating the command resumes from it": (
        "save_safetensors save_only_model save_first_step auto_resume_from_checkpoints dynamic_checkpoint "
        "overwrite_output_dir save_on_each_node enable_jit_checkpoint ignore_data_skip"
    ),
    "`export` merges, quantizes and publishes the model": (
        "hub_* push_to_hub hf_use_auth_token merge_lora merge_method gradio_* inference quantization export_*"
    ),
    "Axolotl has no such key, and ignores it": "eta_min adam_eps",
    "the vocabulary is not padded, and grows with model.new_tokens": (
        "resize_token_embeddings_to_32x mean_resizing_embeddings shrink_embeddings"
    ),
}
# These match a pattern above, and do change the result.
_SIGNIFICANT = ("s2_attention", "sage_attention")
# Keys that tell a config of LLaMA-Factory from one of TRL.
_LLAMA_FACTORY_ONLY = (
    *("stage", "finetuning_type", "template", "dataset", "dataset_dir", "cutoff_len"),
    *("adapter_name_or_path", "export_dir", "infer_backend"),
)


def renamed_keys(peer: str) -> dict[str, str]:
    """Return our key for each key of a peer whose value carries over as it is."""
    return {key: ours for peers, renamed in _RENAMED.items() if peer in peers for key, ours in renamed.items()}


def config_owner(values: Mapping[str, Any]) -> str | None:
    """Return the name of the tool that a config file with these top-level keys is written for, or None."""
    if values.get("base_model"):
        return AXOLOTL
    if "model_name_or_path" in values and any(key in values for key in _LLAMA_FACTORY_ONLY):
        return LLAMA_FACTORY
    # Its experimental trainer, v1, names the model under `model`, which is a section in our files.
    if isinstance(values.get("model"), str) and ("train_dataset" in values or "peft_config" in values):
        return LLAMA_FACTORY
    if "model_name_or_path" in values or "dataset_name" in values:
        return TRL
    return None


def why_not_needed(key: str) -> str | None:
    """Return why a key of Axolotl, TRL or LLaMA-Factory is unnecessary here, or None if it is not known to be."""
    if key in _SIGNIFICANT:
        return None
    for reason, patterns in NOT_NEEDED.items():
        if any(fnmatchcase(key, pattern) for pattern in patterns.split()):
            return reason
    return None
