"""Each kernel beside its reference on the same inputs: for the check at start-up, and for timing."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from runner_kernels.attention import Tree, attention_reference, tree_attention
from runner_kernels.gated import gated, gated_reference
from runner_kernels.logprob import linear_logprob
from runner_kernels.projection import Projection, project, project_reference
from runner_kernels.rms_norm import rms_norm, rms_norm_reference
from runner_kernels.rope import rope, rope_reference

# Relative to the norm of the whole result. Rounding gives about a tenth of these.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_TF32_TOLERANCE = 1e-2


@dataclass(frozen=True)
class Sizes:
    tokens: int
    hidden: int
    intermediate: int
    heads: int
    key_heads: int
    head_width: int
    vocabulary: int
    rank: int = 16


SMALL = Sizes(tokens=77, hidden=96, intermediate=208, heads=6, key_heads=2, head_width=32, vocabulary=1031, rank=16)


@dataclass(frozen=True)
class Case:
    fused: Callable[[], Tensor]
    plain: Callable[[], Tensor]
    inputs: Sequence[Tensor]  # those with a gradient

    def error(self) -> float:
        """The largest relative error among the result and the gradients; NaN if any is not finite."""
        with torch.enable_grad():
            results = self.fused(), self.plain()
            upstream = torch.arange(results[1].numel(), device=results[1].device).sin().view(results[1].shape)
            ours, plain = ([out, *torch.autograd.grad(out, self.inputs, upstream.to(out.dtype))] for out in results)
        errors = [(a.float() - b.float()).norm() / b.float().norm() for a, b in zip(ours, plain, strict=True)]
        return float(torch.stack(errors).detach().max())


def make_case(kernel: str, sizes: Sizes, device: torch.device, dtype: torch.dtype, train_weights: bool) -> Case:
    generator = torch.Generator(device).manual_seed(0)  # the run's own random numbers stay as they are
    inputs = []

    def random(*shape: int, std: float = 1.0, grad: bool = True) -> Tensor:
        tensor = (torch.randn(shape, generator=generator, device=device) * std).to(dtype)
        if grad:
            inputs.append(tensor.requires_grad_())
        return tensor

    def matrix(rows: int, columns: int, grad: bool = train_weights) -> Tensor:
        return random(rows, columns, std=columns**-0.5, grad=grad)

    tokens, hidden = sizes.tokens, sizes.hidden
    if kernel == "head":
        targets = torch.randint(sizes.vocabulary, (tokens,), generator=generator, device=device)
        head = partial(linear_logprob, random(tokens, hidden), matrix(sizes.vocabulary, hidden), None, targets)
        return Case(head, partial(head, fused=False), inputs)
    if kernel == "rms_norm":
        norm = random(1, tokens, hidden), random(hidden, grad=train_weights), 1e-5
        return Case(partial(rms_norm, *norm), partial(rms_norm_reference, *norm), inputs)
    if kernel == "rope":
        q = random(1, tokens, sizes.heads, sizes.head_width).transpose(1, 2)
        tables = random(2, 1, tokens, sizes.head_width, grad=False)
        return Case(partial(rope, q, *tables), partial(rope_reference, q, *tables), inputs)
    if kernel == "swiglu":
        gate, up = random(1, tokens, sizes.intermediate), random(1, tokens, sizes.intermediate)
        return Case(partial(gated, gate, up, "silu"), partial(gated_reference, gate, up, "silu"), inputs)
    if kernel == "attention":  # a prompt of half the tokens, with two completions
        counts = sizes.heads, sizes.key_heads, sizes.key_heads
        q, k, v = (random(1, tokens, heads, sizes.head_width).transpose(1, 2) for heads in counts)
        fork, second, index = tokens // 2, 3 * tokens // 4, torch.arange(tokens)
        end = torch.where((fork <= index) & (index < second), second, tokens)
        tree = Tree(end, torch.where(index < second, index, index - second + fork))
        fused = partial(tree_attention, q, k, v, tree, scale=sizes.head_width**-0.5)
        return Case(fused, partial(attention_reference, *fused.args, **fused.keywords), inputs)
    if kernel == "lora":
        x, rank = random(1, tokens, hidden), sizes.rank
        widths = [heads * sizes.head_width for heads in (sizes.heads, sizes.key_heads, sizes.key_heads)]
        qkv = [
            Projection(matrix(width, hidden), None, None, matrix(rank, hidden, True), matrix(width, rank, True), 2.0)
            for width in widths
        ]
        return Case(
            lambda: torch.cat(project(x, qkv), -1),
            lambda: torch.cat([project_reference(x, layer) for layer in qkv], -1),
            inputs,
        )
    raise ValueError(f"There is no kernel named {kernel!r}")


def self_check(kernel: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why this kernel cannot be trusted on this device, or None if it agrees with its reference."""
    rounds_to_tf32 = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    tolerance = max(TOLERANCE[dtype], _TF32_TOLERANCE if rounds_to_tf32 else 0)
    for train_weights in (False, True):
        try:
            error = make_case(kernel, SMALL, device, dtype, train_weights).error()
        except Exception as failure:  # Triton's compiler and the driver raise many kinds
            return f"its self-check raised {type(failure).__name__}: {failure}"
        if not error <= tolerance:
            return f"its self-check differs from plain PyTorch by {error:.1e}"
    return None


def saved_bytes(run: Callable[[], object], ignore: Iterable[Tensor] = ()) -> int:
    """What `run` keeps for its backward pass, each storage counted once."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        run()
    ignored = {tensor.untyped_storage().data_ptr() for tensor in ignore}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in ignored)
