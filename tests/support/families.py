"""Today's model families as tiny random checkpoints, laid out as on the hub. `tiny.family(NAME)` gives the folder.

Windows, attention chunks and scan chunks are shorter than the test rows, and each family has one layer of each kind.
"""

import copy
import json
import re
from dataclasses import dataclass, field

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

WINDOW = 6
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
MIXED_WINDOWS = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
ROUTED = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
GROUPED_ROUTING = ROUTED | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
THREE_AXES = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
DELTA_NET = HYBRID | {
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": THREE_AXES | {"partial_rotary_factor": 0.5},
}
TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
PICTURE = {"image_size": 16, "patch_size": 4}
QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 32,
    "num_position_embeddings": 16,
}
# The last of them stands for a tower's.
IN_FP32 = r"\.(A_log|D|dt_bias|sinks|linear_attn\.norm\.weight|visual\.merger\.norm\.weight)$"
QWEN_PROCESSOR = ("Qwen3VLProcessor", "Qwen2VLImageProcessor")


@dataclass(frozen=True)
class Family:
    model_type: str
    text: dict
    outer: dict = field(default_factory=dict)  # a multimodal checkpoint's settings, beside `text_config`
    processor: tuple = ()  # the classes of its processor and of its image processor
    has_experts: bool = False
    has_mixers: bool = False  # recurrent or convolution layers

    @property
    def auto_class(self):
        """What plain transformers loads the whole checkpoint with."""
        return AutoModelForImageTextToText if self.outer else AutoModelForCausalLM


FAMILIES = {
    "llama": Family("llama", {}),
    "qwen3": Family("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
    "qwen3_moe": Family("qwen3_moe", ROUTED | {"num_experts": 4, "norm_topk_prob": True}, has_experts=True),
    "gemma3": Family(
        "gemma3",
        MIXED_WINDOWS | {"head_dim": 8},
        {"vision_config": TOWER | PICTURE | {"vision_use_head": False}, "mm_tokens_per_image": 4},
        ("Gemma3Processor", "Gemma3ImageProcessor"),
    ),
    "olmo3": Family("olmo3", MIXED_WINDOWS),
    "smollm3": Family("smollm3", {"no_rope_layer_interval": 2}),
    "qwen3_5": Family(
        "qwen3_5",
        DELTA_NET | {"tie_word_embeddings": True},
        {"vision_config": QWEN_TOWER, "tie_word_embeddings": True},
        QWEN_PROCESSOR,
        has_mixers=True,
    ),
    "qwen3_5_moe": Family(
        "qwen3_5_moe",
        DELTA_NET | ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 16},
        {"vision_config": QWEN_TOWER},
        QWEN_PROCESSOR,
        has_experts=True,
        has_mixers=True,
    ),
    "lfm2": Family(
        "lfm2", {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}, has_mixers=True
    ),
    "granite4_h": Family(
        "granitemoehybrid",
        HYBRID
        | {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8, "position_embedding_type": "nope"}
        | {"num_local_experts": 4, "intermediate_size": 16, "shared_intermediate_size": 32}
        | {"logits_scaling": 2.0, "attention_multiplier": 0.2, "residual_multiplier": 0.5, "embedding_multiplier": 2.0},
        has_experts=True,
        has_mixers=True,
    ),
    "gemma4": Family(
        "gemma4",
        {"num_hidden_layers": 4, "sliding_window": WINDOW, "layer_types": 2 * MIXED_WINDOWS["layer_types"]}
        | {"head_dim": 8, "global_head_dim": 16, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 8, "final_logit_softcapping": 5.0},
        {
            "vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
            "audio_config": TOWER | {"subsampling_conv_channels": [8, 4], "output_proj_dims": 16},
        },
        ("Gemma4Processor", "Gemma4ImageProcessor"),
    ),
    "gpt_oss": Family(
        "gpt_oss",
        MIXED_WINDOWS
        | {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}
        | {"max_position_embeddings": 131072},
        has_experts=True,
    ),
    "llama4": Family(
        "llama4",
        {"head_dim": 8, "num_local_experts": 4, "intermediate_size": 16, "intermediate_size_mlp": 64}
        | {"interleave_moe_layer_step": 2, "no_rope_layer_interval": 2, "attention_chunk_size": WINDOW}
        | {"floor_scale": 4},
        {
            "vision_config": TOWER
            | PICTURE
            | {"intermediate_size": 64, "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}
        },
        ("Llama4Processor", "Llama4ImageProcessor"),
        has_experts=True,
    ),
    "qwen3_vl": Family(
        "qwen3_vl",
        {"head_dim": 8, "rope_parameters": THREE_AXES},
        {"vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0]}},
        QWEN_PROCESSOR,
    ),
    "mistral3": Family(
        "mistral3",
        {"model_type": "mistral", "head_dim": 8, "sliding_window": None},
        {"vision_config": TOWER | PICTURE | {"model_type": "pixtral"}, "tie_word_embeddings": False},
        ("PixtralProcessor", "PixtralImageProcessor"),
    ),
    "nemotron_h": Family(
        "nemotron_h",
        ROUTED
        | {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"], "num_hidden_layers": 4}
        | {"head_dim": 8, "mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 2}
        | {"chunk_size": 8, "n_routed_experts": 4, "moe_shared_expert_intermediate_size": 32},
        has_experts=True,
        has_mixers=True,
    ),
    "deepseek_v3": Family(
        "deepseek_v3",
        GROUPED_ROUTING
        | {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16}
        | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8},
        has_experts=True,
    ),
    "glm4_moe": Family("glm4_moe", GROUPED_ROUTING | {"head_dim": 8, "use_qk_norm": True}, has_experts=True),
}


def make_family(name, vocab_size, seed=0, **settings):
    """`settings` are those of the text model."""
    family = FAMILIES[name]
    ids = {"vocab_size": vocab_size, "pad_token_id": 0, "eos_token_id": 2, "bos_token_id": None}
    if "hidden_size_per_layer_input" in family.text:
        ids["vocab_size_per_layer_input"] = vocab_size
    # Wider than usual, so that a wrong mask or position changes the output by more than rounding.
    spread = {"initializer_range": 0.15}
    text = SIZES | ids | spread | family.text | settings
    whole = family.outer | spread | {"text_config": text} if family.outer else text
    torch.manual_seed(seed)
    model = family.auto_class.from_config(AutoConfig.for_model(family.model_type, **copy.deepcopy(whole)))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.min() == parameter.max():  # a norm or a bias that does nothing could be dropped unnoticed
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def store_in_bf16(folder):
    """Rewrite a saved model as the hub has these families: in bf16, but for the tensors that `IN_FP32` matches."""
    tensors = load_file(folder / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    for name, tensor in tensors.items():
        if "e_score_correction_bias" in name:  # GLM's are this near each other, so bf16 would make most of them equal
            tensors[name] = 6.8 + 0.05 * torch.rand(tensor.shape, generator=generator)
        elif tensor.is_floating_point() and not re.search(IN_FP32, name):
            tensors[name] = tensor.bfloat16()
    save_file(
        {name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"float32"', '"bfloat16"'))


def write_processor(name, folder):
    """By hand: most image processors need torchvision."""
    if not (classes := FAMILIES[name].processor):
        return
    processor = {"processor_class": classes[0]}
    files = {
        "processor_config.json": processor,
        "preprocessor_config.json": processor | {"image_processor_type": classes[1], "do_rescale": True},
    }
    if classes == QWEN_PROCESSOR:
        files["video_preprocessor_config.json"] = processor | {"video_processor_type": "Qwen3VLVideoProcessor"}
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))
