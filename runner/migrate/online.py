"""Translates the options of TRL's online trainers, which Axolotl passes on under its key `trl`."""

from pathlib import Path

from runner.methods.online import OnlineMethod
from runner.migrate.translation import KeyReader

# Sampling options that we lack, with the values that turn them off.
SAMPLING_OFF_VALUES = {"top_k": (0, -1), "min_p": (0,), "repetition_penalty": (1,)}
SERVING_KEYS = (
    "use_vllm vllm_mode vllm_server_host vllm_server_port vllm_server_timeout vllm_enable_sleep_mode vllm_lora_sync "
    "vllm_importance_sampling_cap use_data_producer streaming_partial_batch streaming_min_groups reward_num_workers "
    "skip_zero_advantage_batches vllm_importance_sampling_correction vllm_importance_sampling_mode"
)
NO_SERVER = "completions are sampled without a server, unless rollout.backend=vllm"


def translate_reward_scaling(trl: KeyReader) -> None:
    """Translate `scale_rewards`, which may also be true or false."""
    scale = trl.take("scale_rewards", True)
    if scale is True:
        scale = "group"
    elif scale is False:
        scale = "none"
    trl.set("rl_method.scale_rewards", scale, "scale_rewards")


def as_file_reference(entry: str, folder: Path) -> str:
    """Return MODULE.FUNCTION as FILE.py:FUNCTION, which is found from any working folder, if there is such a file."""
    module, _, function = entry.rpartition(".")
    for root in (Path(), folder):
        file = root / f"{module.replace('.', '/')}.py"
        if file.is_file():
            return f"{file}:{function}"
    return entry


def translate_online_options(trl: KeyReader, method: OnlineMethod) -> None:
    """Translate the keys that are not fields of our method, or record them as lost or not needed."""
    trl.copy_to("chat_template_kwargs", "data.chat_template_kwargs")
    for key, off_values in SAMPLING_OFF_VALUES.items():
        trl.record_lost_unless(key, off_values, "Sampling has a temperature and top_p.")
    if method.beta or trl.values.get("beta"):
        trl.record_lost_unless("use_bias_correction_kl", (True,), "The KL term is always weighted by the ratio.")
    if not trl.values.get("sync_ref_model"):
        for key in ("ref_model_mixup_alpha", "ref_model_sync_steps"):
            trl.record_not_needed(key, "switched off")
    if trl.take("async_prefetch"):
        trl.record_lost("async_prefetch", "With rollout.backend=vllm, rollout.ahead=true samples one step ahead.")
    for key in SERVING_KEYS.split():
        trl.record_not_needed(key, NO_SERVER)
