"""How far two computations of the same thing may differ by rounding alone.

Every check that compares a fast path with a plain one takes its limit from here.
"""

from typing import Literal

import torch

# kernel:    one kernel's result or gradient, relative to the norm of the whole tensor.
# logprobs:  a whole model's log-probs, as the mean difference over their mean size.
# scores:    the same for a scalar head. Its outputs lie near 0, where rounding is a large part of them.
# gradients: a whole model's gradient, relative to its norm.
Quantity = Literal["kernel", "logprobs", "scores", "gradients"]

# TF32 keeps as many bits of a number as fp16. For a kernel, rounding gives about a tenth of the limit.
_TOLERANCES: dict[Quantity, dict[torch.dtype, float]] = {
    "kernel": {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2},
    "logprobs": {torch.float32: 2e-4, torch.float16: 0.05, torch.bfloat16: 0.05},
    "scores": {torch.float32: 2e-4, torch.float16: 0.25, torch.bfloat16: 0.25},
    "gradients": {torch.float32: 1e-3, torch.float16: 0.1, torch.bfloat16: 0.1},
}


def rounding_tolerance(
    quantity: Quantity, device: torch.device, dtype: torch.dtype, *, always_tf32: bool = False, int8: bool = False
) -> float:
    """Return the largest relative error in `quantity` that rounding explains on this device.

    fp32 on a GPU counts as TF32 if PyTorch's switch is on now, or with `always_tf32`, which is for kernels that use
    it whatever the switch says. `int8` is for a model whose layers round their inputs to 8 bits.
    """
    if int8:
        dtype = torch.bfloat16
    elif dtype == torch.float32 and device.type == "cuda":
        if always_tf32 or torch.backends.cuda.matmul.fp32_precision == "tf32":
            dtype = torch.float16
    return _TOLERANCES[quantity][dtype]
