"""A cuda:0 that computes on the CPU. Like CUDA it refuses to mix devices, and it notes where the host would wait.

Import it before torch: `pytest -p tests.simulated.device`. It has no streams, NCCL or Triton.
"""

import ctypes
import hashlib
import importlib.util
import os
import subprocess
import sys
import traceback
from collections import Counter
from functools import partial
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(__file__).parents[2]
PRODUCT = (str(ROOT / "runner"), str(ROOT / "kernels"))


def _build():
    source, torch_folder = Path(__file__).with_suffix(".cpp"), Path(importlib.util.find_spec("torch").origin).parent
    mark = hashlib.sha256(source.read_bytes() + f"{torch_folder}{version('torch')}".encode()).hexdigest()[:12]
    library = Path.home() / ".cache" / "espalier-tests" / f"simulated-{mark}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        own, libraries = library.with_suffix(f".{os.getpid()}"), torch_folder / "lib"
        linked = [f"-L{libraries}", "-ltorch_cpu", "-lc10", f"-Wl,-rpath,{libraries}"]
        subprocess.run(
            ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{torch_folder / 'include'}", source, *linked, "-o", own],
            check=True,
        )
        own.rename(library)
    return library


assert "torch" not in sys.modules, "torch looks for its CUDA hooks once"
ctypes.CDLL(str(_build()))

# These would load their real CUDA parts if they saw a device as they were imported.
import bitsandbytes  # noqa: E402, F401
import peft  # noqa: E402, F401
import torch  # noqa: E402
import torch._dynamo  # noqa: E402
from torch.utils import _pytree as pytree  # noqa: E402

from runner_kernels import dispatch  # noqa: E402

waits = Counter()  # by the product's innermost line

on_device, on_host = torch.ops.simulated.on_device.default, torch.ops.simulated.on_host.default
HOST_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
METADATA_ONLY = {
    "as_strided",
    "view",
    "_reshape_alias",
    "unfold",
    "set_",
    "view_as_real",
    "view_as_complex",
    "is_set_to",
}
CHOOSE_A_BACKEND = {"copy_", "convolution", "convolution_backward"}  # by themselves, and would choose CUDA's
WIDENING_PRODUCTS = {
    (name, overload) for name in ("mm", "addmm", "bmm", "baddbmm") for overload in ("dtype", "dtype_out")
}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}  # their indices may be on the host
RESULT_ON_HOST = {
    "_local_scalar_dense",
    "equal",
    "nonzero",
    "masked_select",
    "_unique2",
    "unique_consecutive",
    "unique_dim",
    "bincount",
}


def _note_wait():
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_filename.startswith(PRODUCT))
    if frame := next(frames, None):
        waits[f"{Path(frame.f_code.co_filename).relative_to(ROOT)}:{frame.f_lineno}"] += 1


def _rebind(tensor, host):
    """Gives a device tensor the bytes and shape of a host one."""
    setter = torch.ops.aten.set_.source_Storage_storage_offset
    setter.redispatch(HOST_KEY, tensor, on_device(host).untyped_storage(), 0, host.shape, host.stride())
    return tensor


def _check_devices(name, arguments, options):
    tensors = [leaf for leaf in pytree.tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)]
    strays = [tensor for tensor in tensors if tensor.is_cpu and tensor.ndim]
    if name == "copy_":
        target, source, *non_blocking = arguments
        waiting = target.device != source.device and not (target.is_cuda and any(non_blocking))
    elif name in INDEXING and arguments[0].is_cuda:
        indices = [index for index in arguments[1] if index is not None]
        waiting = bool(strays) or (name == "index" and any(index.dtype == torch.bool for index in indices))
        strays = [tensor for tensor in strays if not any(tensor is index for index in indices)]
    else:
        waiting = name in RESULT_ON_HOST
    if strays and name != "copy_":
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got cuda:0 and cpu")
    if waiting:
        _note_wait()


def _on_host_instead(operator, name, *arguments, **options):
    if name in METADATA_ONLY:
        return operator.redispatch(HOST_KEY, *arguments, **options)
    if name == "resize_":
        tensor, shape = arguments[:2]
        return (
            tensor
            if list(tensor.shape) == list(shape)
            else _rebind(tensor, torch.empty(shape, dtype=tensor.dtype, device="cpu"))
        )
    _check_devices(name, arguments, options)
    twins = {}

    def lowered(tensor):
        if not tensor.is_cuda:
            return tensor
        twin = on_host(tensor) if tensor.numel() else torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        twins[id(twin)] = twin, tensor
        return twin

    # The dispatcher hands a wrapped number over as a plain one, which not every operator takes back.
    wraps = not torch._C._should_allow_numbers_as_tensors(name)
    given = [
        torch.tensor(value, device="cpu")
        if wraps and isinstance(value, int | float) and str(slot.type) == "Tensor"
        else value
        for value, slot in zip(arguments, operator._schema.arguments, strict=False)
    ]
    given, options = pytree.tree_map_only(torch.Tensor, lowered, (given, options))
    stays_on_host = options.get("device") is not None and options["device"].type == "cpu"
    options |= {
        key: value for key, value in {"device": torch.device("cpu"), "pin_memory": False}.items() if key in options
    }
    with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
        result = _call(operator, name, given, options)
    for twin, tensor in twins.values():
        if twin.shape != tensor.shape:  # an `out=` that the operator resized
            _rebind(tensor, twin)
    if name == "copy_" or stays_on_host:
        return arguments[0] if name == "copy_" else result
    return pytree.tree_map_only(
        torch.Tensor, lambda out: twins[id(out)][1] if id(out) in twins else on_device(out), result
    )


def _call(operator, name, arguments, options):
    """Only CUDA's softmax and matrix products go from 16 to 32 bits by themselves."""
    if (name, operator._overloadname) in WIDENING_PRODUCTS:
        return getattr(torch, name)(*(tensor.to(arguments[-1]) for tensor in arguments[:-1]), **options)
    if name in ("_softmax", "_log_softmax") and arguments[2]:
        return operator(arguments[0].float(), arguments[1], False)
    if name.endswith("softmax_backward_data"):
        return operator(*arguments[:3], arguments[0].dtype).to(arguments[3])
    return operator(*arguments, **options)


def _register_operators():
    libraries = {space: torch.library.Library(space, "IMPL") for space in ("aten", "bitsandbytes")}
    for qualified in torch._C._dispatch_get_all_op_names():
        space, name, overload = (*qualified.replace("::", ".").split("."), "default")[:3]
        has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, qualified)
        if (
            space in libraries
            and not (has("CUDA") or has("CompositeImplicitAutograd"))
            and (has("CPU") or name in CHOOSE_A_BACKEND or (name, overload) in WIDENING_PRODUCTS or space != "aten")
        ):
            operator = getattr(getattr(getattr(torch.ops, space), name), overload)
            libraries[space].impl(operator, partial(_on_host_instead, operator, name), "CUDA")
    return libraries


def _pose_as_an_a100():
    memory, name = 80 * 2**30, "NVIDIA A100-SXM4-80GB"
    properties = SimpleNamespace(
        **{"name": name, "total_memory": memory, "major": 8, "minor": 0, "multi_processor_count": 108, "warp_size": 32},
        **{
            "regs_per_multiprocessor": 65536,
            "max_threads_per_multi_processor": 2048,
            "gcnArchName": "",
            "L2_cache_size": 2**25,
        },
    )
    idle = "init _lazy_init set_device synchronize empty_cache manual_seed_all set_rng_state set_sync_debug_mode"
    zeros = "current_device _exchange_device _maybe_exchange_device memory_allocated memory_reserved"
    answers = dict.fromkeys(idle.split()) | dict.fromkeys(
        [*zeros.split(), "max_memory_allocated", "reset_peak_memory_stats"], 0
    )
    answers |= {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
    }
    answers |= {"get_device_properties": properties, "get_device_name": name, "get_device_capability": (8, 0)}
    answers |= {"get_arch_list": ["sm_80"], "mem_get_info": (memory, memory), "get_rng_state": torch.get_rng_state()}
    answers["current_stream"] = SimpleNamespace(record_event=lambda: SimpleNamespace(synchronize=_note_wait))
    for function, answer in answers.items():
        setattr(torch.cuda, function, partial(lambda answer, *_, **__: answer, answer))
    torch.Tensor.pin_memory = lambda tensor: tensor
    # Without Triton, FlexAttention is traced and then run operator by operator, and the kernels take their torch paths.
    compile_for_real = torch.compile
    torch.compile = lambda *given, **options: compile_for_real(*given, **options | {"backend": "aot_eager"})
    importlib.import_module("runner.models.fusion.applying")  # it keeps the real answer, and so leaves the kernels on
    dispatch.has_triton = lambda: False
    importlib.import_module("trl.kernels.chunked_logprob")._TRITON_AVAILABLE = False
    importlib.import_module("trl.trainer.utils").is_triton_available = lambda: False


LIBRARIES = _register_operators()  # a registration lasts as long as its library
_pose_as_an_a100()
