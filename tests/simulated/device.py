"""A cuda:0 that computes on the CPU. Like CUDA it refuses to mix devices, and it notes where the host would wait.

Import it before torch: `pytest -p tests.simulated.device`. It has no streams or NCCL. It is an A100 on which the
kernels take their torch paths, except within `compute_capability` and `triton_kernels`. counters.py has its counts of
waits, launches and bytes.
"""

import ctypes
import hashlib
import importlib.util
import os
import subprocess
import sys
from contextlib import contextmanager
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from tests.simulated import counters
from tests.simulated.counters import launches, measure_memory, operations, waits

__all__ = ["compute_capability", "launches", "measure_memory", "operations", "triton_kernels", "waits"]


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
counters.read_bytes_from(ctypes.CDLL(str(_build())))

# These would load their real CUDA parts if they saw a device as they were imported.
import bitsandbytes  # noqa: E402, F401
import peft  # noqa: E402, F401
import torch  # noqa: E402
import torch._dynamo  # noqa: E402
from torch.utils import _pytree as pytree  # noqa: E402

from runner_kernels import dispatch  # noqa: E402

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
ALLOCATING = {"empty", "empty_strided"}
ALLOCATOR = SimpleNamespace(fills_with_ones=False)
A100 = SimpleNamespace(
    name="NVIDIA A100-SXM4-80GB",
    total_memory=80 * 2**30,
    major=8,
    minor=0,
    multi_processor_count=108,
    warp_size=32,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    gcnArchName="",
    L2_cache_size=2**25,
    memory_clock_rate=1_593_000,
    memory_bus_width=5120,
)
# One launch of a foreach or fused operator takes this many tensors of each list, by the number of lists.
TENSORS_PER_LAUNCH = {1: 110, 2: 64, 3: 48, 4: 36, 5: 30}


def _rebind(tensor, host):
    """Gives a device tensor the bytes and shape of a host one."""
    setter = torch.ops.aten.set_.source_Storage_storage_offset
    setter.redispatch(HOST_KEY, tensor, on_device(host).untyped_storage(), 0, host.shape, host.stride())
    return tensor


def _host_twin(tensor):
    """Return a host tensor over a device tensor's bytes."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    if tensor.is_conj():  # torch would resolve the conjugate for `on_host` with a copy, which comes back here
        return on_host(tensor.conj()).conj()
    return on_host(tensor)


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
        counters.note_wait()


def _count(name, arguments, options):
    """Note an operator with the kernels that CUDA would launch for it."""
    launched = 1
    if name in ALLOCATING:
        launched = 0
    elif name.startswith(("_foreach_", "_fused_", "_amp_foreach_")):
        launched = _foreach_launches(name, arguments)
    elif name == "_grouped_mm" and not _has_grouped_kernel(arguments[0].dtype):
        offsets = options.get("offs", arguments[2] if len(arguments) > 2 else None)
        if offsets is not None:  # torch copies them to the host, and runs one product for each group
            counters.note_wait()
            launched += len(offsets)
    counters.note_operation(name, launched)


def _has_grouped_kernel(dtype):
    """True if `torch._grouped_mm` is one kernel on the current device."""
    return dtype == torch.bfloat16 and torch.cuda.get_device_capability()[0] in (9, 10)


def _foreach_launches(name, arguments):
    """Return the launches of an operator on lists of tensors.

    Tensors share a launch only if each list has one dtype, and those at one index are dense with the same strides.
    A real launch also ends after 21 million elements, by when the device and not the host sets the pace.
    """
    lists = [given for given in arguments if isinstance(given, list) and given and isinstance(given[0], torch.Tensor)]
    lists = [given for given in lists if given[0].ndim == lists[0][0].ndim]  # without an optimizer's step counts
    count = len(lists[0])
    dtypes = [{tensor.dtype for tensor in given} for given in lists]
    casts = name == "_foreach_copy_" and all(len(found) == 1 for found in dtypes)
    is_uniform = casts or len(set().union(*dtypes)) == 1
    if not is_uniform or not all(map(_are_dense_alike, zip(*lists, strict=True))):
        return count
    depth = len(lists) + (not name.endswith("_") and name != "_foreach_norm")  # the results are one more list
    return -(-count // TENSORS_PER_LAUNCH[depth]) + 2 * (name == "_foreach_norm")


def _are_dense_alike(tensors):
    """True if the tensors have one shape and the same strides, and no gaps between their elements."""
    first = tensors[0]
    is_dense = first.is_contiguous() or (first.ndim == 2 and first.stride() == (1, first.shape[0]))
    return is_dense and all((tensor.shape, tensor.stride()) == (first.shape, first.stride()) for tensor in tensors)


@counters.off_the_clock
def _on_host_instead(operator, name, *arguments, **options):
    if name in METADATA_ONLY:
        counters.note_operation(name, launched=0)
        return operator.redispatch(HOST_KEY, *arguments, **options)
    if name == "resize_":
        tensor, shape = arguments[:2]
        return (
            tensor
            if list(tensor.shape) == list(shape)
            else _rebind(tensor, torch.empty(shape, dtype=tensor.dtype, device="cpu"))
        )
    _check_devices(name, arguments, options)
    _count(name, arguments, options)
    twins = {}

    def lowered(tensor):
        if not tensor.is_cuda:
            return tensor
        twin = _host_twin(tensor)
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
    with (
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch._C._DisableAutocast(),
        torch._C.DisableTorchFunction(),
        counters.scratch_memory(),
    ):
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
    """Call the CPU's operator. Only CUDA's softmax and products widen, and only its histc takes integers."""
    if (name, operator._overloadname) in WIDENING_PRODUCTS:
        return getattr(torch, name)(*(tensor.to(arguments[-1]) for tensor in arguments[:-1]), **options)
    if name in ALLOCATING and ALLOCATOR.fills_with_ones:
        return operator(*arguments, **options).fill_(1)
    if name == "histc" and not arguments[0].is_floating_point():
        return operator(arguments[0].float(), *arguments[1:], **options).to(arguments[0].dtype)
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
        # A CPU build composes these of other operators, while CUDA has kernels for them.
        has_own_kernel = name.startswith("_foreach_") or name == "_grouped_mm" or (name, overload) in WIDENING_PRODUCTS
        if (
            space in libraries
            and not (has("CUDA") or has("CompositeImplicitAutograd"))
            and (has("CPU") or name in CHOOSE_A_BACKEND or has_own_kernel or space != "aten")
        ):
            operator = getattr(getattr(getattr(torch.ops, space), name), overload)
            libraries[space].impl(operator, partial(_on_host_instead, operator, name), "CUDA")
    return libraries


def _count_flex_attention_as_compiled():
    """Count FlexAttention, which runs here operator by operator, as the kernels that Inductor makes of it."""
    module = importlib.import_module("torch._higher_order_ops.flex_attention")

    @counters.off_the_clock
    def compiled(dense, name, launched, *arguments, **options):
        with counters.one_operation(name, launched):
            return dense(*arguments, **options)

    cuda = torch._C.DispatchKey.CUDA
    module.flex_attention.py_impl(cuda)(partial(compiled, module.sdpa_dense, "flex_attention", 1))
    # The backward pass first sums the products of the output and its gradient.
    backward = partial(compiled, module.sdpa_dense_backward, "flex_attention_backward", 2)
    module.flex_attention_backward.py_impl(cuda)(backward)


@contextmanager
def compute_capability(major, minor):
    """Make the device one of this compute capability within the block."""
    with mock.patch.multiple(A100, major=major, minor=minor):
        yield


def _widen_bf16(handle):
    """Return a value of Triton's interpreter in fp32 if it is in bf16, and otherwise as it is."""
    import triton.language as tl

    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return type(handle)((handle.data.astype("uint32") << 16).view("float32"), tl.float32)


@contextmanager
def triton_kernels(compute=True):
    """Send device tensors to the Triton kernels within the block. Each call is one launch, run by the interpreter.

    The interpreter takes milliseconds for each program, and truncates where a GPU rounds to bf16. Without `compute`
    a kernel is only counted. Tensors are then allocated full of ones, so that a step's results stay finite.
    """
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder
    from triton.runtime.jit import JITFunction

    interpreted = cache(InterpretedFunction)

    def lowered(tensor):
        if not tensor.is_cuda:
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        return on_host(tensor.detach()) if tensor.numel() else torch.empty(0, dtype=tensor.dtype, device="cpu")

    @counters.off_the_clock
    def launch(kernel, *arguments, **options):
        with counters.one_operation(f"triton {kernel.__name__}", 1), counters.scratch_memory():
            if compute:
                arguments, options = pytree.tree_map_only(torch.Tensor, lowered, (arguments, options))
                interpreted(kernel.fn).run(*arguments, **options)

    def call(function, *arguments, **options):
        return interpreted(function.fn)(*arguments, **options)

    interpreted_dot = InterpreterBuilder.create_dot

    def dot(builder, left, right, *others):  # the interpreter would multiply the bits of bf16 as integers
        return interpreted_dot(builder, _widen_bf16(left), _widen_bf16(right), *others)

    with (
        mock.patch.multiple(JITFunction, run=launch, __call__=call),
        mock.patch.object(InterpreterBuilder, "create_dot", dot),
        mock.patch.object(dispatch, "has_triton", lambda: True),
        mock.patch.object(ALLOCATOR, "fills_with_ones", not compute),
    ):
        yield


def _pose_as_an_a100():
    memory, name = A100.total_memory, A100.name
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
    answers |= {"get_device_properties": A100, "get_device_name": name}
    answers |= {"get_arch_list": ["sm_80"], "mem_get_info": (memory, memory), "get_rng_state": torch.get_rng_state()}
    answers["current_stream"] = SimpleNamespace(record_event=lambda: SimpleNamespace(synchronize=counters.note_wait))
    for function, answer in answers.items():
        setattr(torch.cuda, function, partial(lambda answer, *_, **__: answer, answer))
    torch.cuda.get_device_capability = lambda device=None: (A100.major, A100.minor)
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
_count_flex_attention_as_compiled()
