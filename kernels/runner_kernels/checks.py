"""Pairs each kernel with its reference on the same random inputs, for the check at start-up and for timing."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from runner_kernels.attention.backends import tree_attention
from runner_kernels.attention.tree import Tree, attention_reference
from runner_kernels.dispatch import runs_triton
from runner_kernels.gated import gated, gated_reference
from runner_kernels.grouped import Stack, StackQuantization, grouped_project, grouped_project_reference
from runner_kernels.grouped_products import suits_triton
from runner_kernels.logprob import linear_logprob
from runner_kernels.projection import Projection, project, project_reference
from runner_kernels.rms_norm import rms_norm, rms_norm_reference
from runner_kernels.rope import rope, rope_reference
from runner_kernels.tolerance import rounding_tolerance


@dataclass(frozen=True)
class Sizes:
    """The sizes of a model and of a pack, from which each kernel's inputs follow."""

    tokens: int
    hidden: int
    intermediate: int
    heads: int
    key_heads: int
    head_width: int
    vocabulary: int
    rank: int = 16
    experts: int = 4  # in their cases, `tokens` counts a token once for each of its experts


SMALL = Sizes(tokens=77, hidden=96, intermediate=208, heads=6, key_heads=2, head_width=32, vocabulary=1031, rank=16)


@dataclass(frozen=True)
class Case:
    """A kernel and its reference, both bound to the same inputs."""

    fused: Callable[[], Tensor]
    plain: Callable[[], Tensor]
    inputs: Sequence[Tensor]  # those that have a gradient

    def error(self) -> float:
        """Return the largest relative error among the result and the gradients, or NaN if one is not finite."""
        with torch.enable_grad():
            actual = self.with_gradients(self.fused())
            expected = self.with_gradients(self.plain())
        errors = [(a.float() - b.float()).norm() / b.float().norm() for a, b in zip(actual, expected, strict=True)]
        return float(torch.stack(errors).detach().max())

    def with_gradients(self, result: Tensor) -> list[Tensor]:
        """Return a result followed by the inputs' gradients, for an upstream gradient that is fixed but irregular."""
        upstream = torch.arange(result.numel(), device=result.device).sin().view(result.shape)
        return [result, *torch.autograd.grad(result, self.inputs, upstream.to(result.dtype))]


class _RandomInputs:
    """Makes the random tensors of one case, and lists those that have a gradient."""

    def __init__(self, device: torch.device, dtype: torch.dtype, train_weights: bool) -> None:
        self.device = device
        self.dtype = dtype
        self.train_weights = train_weights
        self.generator = torch.Generator(device).manual_seed(0)  # the run's own random numbers stay as they are
        self.with_gradient: list[Tensor] = []

    def normal(self, *shape: int, std: float = 1.0, grad: bool = True) -> Tensor:
        """Return a tensor of normally distributed values. With `grad`, also add it to `with_gradient`."""
        tensor = (torch.randn(shape, generator=self.generator, device=self.device) * std).to(self.dtype)
        if grad:
            self.with_gradient.append(tensor.requires_grad_())
        return tensor

    def weight(self, outputs: int, inputs: int, *, is_adapter: bool = False) -> Tensor:
        """Return a random weight for a linear layer, scaled so that its outputs are as large as its inputs."""
        return self.normal(outputs, inputs, std=inputs**-0.5, grad=self.train_weights or is_adapter)


def _head_case(sizes: Sizes, random: _RandomInputs) -> Case:
    """Return the test case for the output head's log-probs at random targets."""
    targets = torch.randint(sizes.vocabulary, (sizes.tokens,), generator=random.generator, device=random.device)
    hidden, weight = random.normal(sizes.tokens, sizes.hidden), random.weight(sizes.vocabulary, sizes.hidden)
    head = partial(linear_logprob, hidden, weight, None, targets)
    return Case(head, partial(head, fused=False), random.with_gradient)


def _rms_norm_case(sizes: Sizes, random: _RandomInputs) -> Case:
    """Return the test case for RMSNorm."""
    x, weight = random.normal(1, sizes.tokens, sizes.hidden), random.normal(sizes.hidden, grad=random.train_weights)
    return Case(partial(rms_norm, x, weight, 1e-5), partial(rms_norm_reference, x, weight, 1e-5), random.with_gradient)


def _rope_case(sizes: Sizes, random: _RandomInputs) -> Case:
    """Return the test case for the rotary embedding of queries."""
    q = random.normal(1, sizes.tokens, sizes.heads, sizes.head_width).transpose(1, 2)
    cos, sin = random.normal(2, 1, sizes.tokens, sizes.head_width, grad=False)
    return Case(partial(rope, q, cos, sin), partial(rope_reference, q, cos, sin), random.with_gradient)


def _swiglu_case(sizes: Sizes, random: _RandomInputs) -> Case:
    """Return the test case for `silu(gate) * up`."""
    gate, up = random.normal(1, sizes.tokens, sizes.intermediate), random.normal(1, sizes.tokens, sizes.intermediate)
    return Case(partial(gated, gate, up, "silu"), partial(gated_reference, gate, up, "silu"), random.with_gradient)


def _attention_case(sizes: Sizes, random: _RandomInputs) -> Case:
    """Return the test case for tree attention over a prompt of half the tokens, with two completions."""
    tokens = sizes.tokens
    head_counts = (sizes.heads, sizes.key_heads, sizes.key_heads)
    q, k, v = (random.normal(1, tokens, heads, sizes.head_width).transpose(1, 2) for heads in head_counts)
    first_start, second_start = tokens // 2, 3 * tokens // 4
    index = torch.arange(tokens)
    end = torch.where((first_start <= index) & (index < second_start), second_start, tokens)
    positions = torch.where(index < second_start, index, index - second_start + first_start)
    arguments = (q, k, v, Tree(end, positions))
    scale = sizes.head_width**-0.5
    fused = partial(tree_attention, *arguments, scale=scale)
    return Case(fused, partial(attention_reference, *arguments, scale=scale), random.with_gradient)


def _lora_case(sizes: Sizes, random: _RandomInputs) -> Case:
    """Return the test case for the query, key and value projections, each with a LoRA adapter."""
    x = random.normal(1, sizes.tokens, sizes.hidden)
    layers = []
    for heads in (sizes.heads, sizes.key_heads, sizes.key_heads):
        outputs = heads * sizes.head_width
        weight = random.weight(outputs, sizes.hidden)
        lora_a = random.weight(sizes.rank, sizes.hidden, is_adapter=True)
        lora_b = random.weight(outputs, sizes.rank, is_adapter=True)
        layers.append(Projection(weight, lora_a=lora_a, lora_b=lora_b, scaling=2.0))
    return Case(
        lambda: torch.cat(project(x, layers), -1),
        lambda: torch.cat([project_reference(x, layer) for layer in layers], -1),
        random.with_gradient,
    )


def _experts_case(sizes: Sizes, random: _RandomInputs, *, is_4bit: bool = False) -> Case:
    """Return the test case for a stack of experts with a bias and a LoRA adapter. The first expert gets no rows.

    A trained stack gets four times the rows, so that at small sizes the two cases have tiles of both heights.
    """
    experts, inputs, outputs = sizes.experts, sizes.hidden, sizes.intermediate
    count = sizes.tokens
    if random.train_weights:
        count *= 4
    owners = torch.randint(1, experts, (count,), generator=random.generator, device=random.device).sort().values
    ends = torch.searchsorted(owners, torch.arange(experts, device=random.device), right=True, out_int32=True)

    rows = random.normal(count, inputs)
    weight = random.normal(experts, outputs, inputs, std=inputs**-0.5, grad=random.train_weights and not is_4bit)
    quantization = None
    if is_4bit:
        quantization = StackQuantization(tuple(weight.shape), weight.dtype, "nf4")
        weight = quantization.quantize(weight, torch.uint8)
    bias = random.normal(experts, outputs, grad=random.train_weights)
    down = random.normal(experts, inputs, sizes.rank, std=inputs**-0.5)
    up = random.normal(experts, sizes.rank, outputs, std=sizes.rank**-0.5)

    arguments = (rows, ends, Stack(weight, quantization=quantization, bias=bias), [(down, up)])
    fused = partial(grouped_project, *arguments, use_triton=runs_triton(rows) and suits_triton(random.device))
    return Case(fused, partial(grouped_project_reference, *arguments), random.with_gradient)


_CASES: dict[str, Callable[[Sizes, _RandomInputs], Case]] = {
    "head": _head_case,
    "rms_norm": _rms_norm_case,
    "rope": _rope_case,
    "swiglu": _swiglu_case,
    "attention": _attention_case,
    "lora": _lora_case,
    "experts": _experts_case,
    "experts_4bit": partial(_experts_case, is_4bit=True),
}


def make_case(kernel: str, sizes: Sizes, device: torch.device, dtype: torch.dtype, train_weights: bool) -> Case:
    """Return the named kernel and its reference on random inputs. With `train_weights`, base weights have gradients."""
    if kernel not in _CASES:
        raise ValueError(f"There is no kernel named {kernel!r}")
    return _CASES[kernel](sizes, _RandomInputs(device, dtype, train_weights))


def self_check(kernel: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why this kernel cannot be trusted on this device, or None if it agrees with its reference."""
    tolerance = rounding_tolerance("kernel", device, dtype)
    for train_weights in (False, True):
        try:
            error = make_case(kernel, SMALL, device, dtype, train_weights).error()
        except torch.OutOfMemoryError:  # that says nothing about the kernel
            raise
        except Exception as failure:  # Triton's compiler and the driver raise many kinds
            return f"its self-check raised {type(failure).__name__}: {failure}"
        if not error <= tolerance:  # written so that NaN fails
            return f"its self-check differs from plain PyTorch by {error:.1e}"
    return None


def saved_bytes(run: Callable[[], object], ignore: Iterable[Tensor] = ()) -> int:
    """Call `run`, and return the bytes that autograd saves for its backward pass.

    Each storage counts once, and those of the tensors in `ignore` do not count.
    """
    storages = {}

    def record(tensor: Tensor) -> Tensor:
        """Note the storage of a tensor that autograd saves, and return the tensor detached."""
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        run()
    ignored = {tensor.untyped_storage().data_ptr() for tensor in ignore}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in ignored)
