"""Runs in vLLM's environment: builds its model from our arguments, and has its own loaders read what we send.

No token is computed, so a CPU will do. Only the kernels are stood in for. The argument is a JSON file of cases, and the
result replaces it.
"""

import json
import sys
import traceback
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock, patch

import torch
from safetensors.torch import load_file
from vllm.config import set_current_vllm_config
from vllm.distributed import destroy_model_parallel, init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.entrypoints.serve.lora.protocol import LoadLoRAAdapterRequest
from vllm.lora.layers import FusedMoEWithLoRA, LogitsProcessorWithLoRA, VocabParallelEmbeddingWithLoRA
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernelModularImpl
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.argparse_utils import FlexibleArgumentParser

CPU = torch.device("cpu")
STORE = Path(sys.argv[1]).with_suffix(".store")
PARSER = make_arg_parser(FlexibleArgumentParser())


class AnyTorchvision:
    """Finds an empty stand-in for each module of torchvision, which does not import beside this torch."""

    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] == "torchvision" else None

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


@contextmanager
def configured(arguments):
    parsed = PARSER.parse_args([*arguments, "--enforce-eager"])
    parsed.model = parsed.model_tag
    with (
        patch("vllm.triton_utils.HAS_TRITON", True),
        patch("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect()),  # saves imports
    ):
        config = AsyncEngineArgs.from_cli_args(parsed).create_engine_config()
    experts_kernel = "vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method.select_unquantized_moe_backend"
    with (
        set_current_vllm_config(config),
        patch(experts_kernel, return_value=(UnquantizedMoeBackend.TRITON, MagicMock(is_monolithic=lambda: False))),
        patch("vllm.lora.layers.fused_moe.FusedMoEModularMethod", lambda method, kernel: method),
        patch.object(FusedMoEWithLoRA, "set_mapping"),
    ):
        init_distributed_environment(1, 0, f"file://{STORE}", 0, "gloo")
        initialize_model_parallel()
        try:
            yield config
        finally:
            destroy_model_parallel()  # the next model may need a group for its experts


def load(config, file):
    """vLLM's model with the weights in `file`, and the names of those that it took."""
    config.compilation_config.static_forward_context.clear()
    model = initialize_model(config)
    for parameter in model.parameters():
        parameter.data.zero_()
    return model, set(model.load_weights(load_file(file).items()))


def largest_difference(ours, theirs):
    assert ours.keys() == theirs.keys()
    return max(float((ours[name] - theirs[name]).abs().max()) for name in ours)


def merge(model, wrapper):
    """Add the factors that vLLM holds in `wrapper` to the weights that it would use them with."""
    if isinstance(wrapper, FusedMoEWithLoRA):
        experts = wrapper.base_layer.routed_experts
        up = [b[0] @ a[0] for a, b in zip(wrapper.w13_lora_a_stacked, wrapper.w13_lora_b_stacked, strict=True)]
        experts.w13_weight += torch.cat(up, 1)
        experts.w2_weight += wrapper.w2_lora_b_stacked[0][0] @ wrapper.w2_lora_a_stacked[0][0]
    elif isinstance(wrapper, LogitsProcessorWithLoRA):
        change = wrapper.lora_b_stacked[0, 0] @ wrapper.lora_a_stacked[0, 0]
        (head,) = (weight for name, weight in model.named_parameters() if "lm_head" in name)
        head[: len(change)] += change
    elif isinstance(wrapper, VocabParallelEmbeddingWithLoRA):
        change = wrapper.lora_a_stacked[0] @ wrapper.lora_b_stacked[0, 0].T
        wrapper.base_layer.weight[: len(change)] += change
    else:
        pairs = zip(wrapper.lora_a_stacked, wrapper.lora_b_stacked, strict=True)
        change = torch.cat([b[0, 0] @ a[0, 0] for a, b in pairs])
        if change.any():  # a convolution is wrapped too, and has another shape
            wrapper.base_layer.weight += change


def check_adapter(config, case):
    """How far the base is from the model that peft has merged, and which weights still differ with the adapter."""
    merged = dict(load(config, case["merged"])[0].named_parameters())
    model, _ = load(config, case["base"])
    weights = dict(model.named_parameters())
    base = {name: weight.clone() for name, weight in weights.items()}

    for module in model.modules():
        if isinstance(module, MoERunner):
            module.routed_experts.quant_method.moe_kernel = MagicMock(
                impl=MagicMock(FusedMoEKernelModularImpl), is_monolithic=False
            )
    manager = WorkerLoRAManager(config, CPU, model.embedding_modules)
    manager.create_lora_manager(model, config)
    body = LoadLoRAAdapterRequest(**case["request"])
    manager.add_adapter(LoRARequest(body.lora_name, 1, body.lora_path, is_3d_lora_weight=body.is_3d_lora_weight))
    for wrapper in model.lora_manager.modules.values():
        merge(model, wrapper)
    wrong = [name for name in weights if not torch.allclose(weights[name], merged[name], atol=1e-5)]
    ignored = [name for name in wrong if torch.equal(weights[name], base[name])]
    return {"before": largest_difference(base, merged), "wrong": wrong, "ignored": ignored}


def check_full_weights(config, case):
    """What an update with our tensors leaves out or gets wrong, beside loading the checkpoint."""
    expected, required = load(config, case["base"])
    model, loaded = load(config, case["sent"])
    return {
        "missing": sorted(required - loaded),
        "after": largest_difference(model.state_dict(), expected.state_dict()),
    }


def main():
    sys.meta_path.append(AnyTorchvision())
    file = Path(sys.argv[1])
    results = {}
    for name, case in json.loads(file.read_text()).items():
        check = check_adapter if "request" in case else check_full_weights
        try:
            with torch.no_grad(), configured(case["arguments"]) as config:
                results[name] = check(config, case)
        except Exception:
            results[name] = {"error": traceback.format_exc()}
        print(name, results[name], flush=True)
    file.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
