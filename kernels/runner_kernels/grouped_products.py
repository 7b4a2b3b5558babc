"""The two matrix products of experts, on rows that are sorted by expert. `grouped` builds their gradients from them.

`ends` [experts] says where each expert's rows end. A product runs on PyTorch's kernel if the device has one, or else on
Triton's if the caller allows it. What is left makes the host wait for `ends`, and takes one product for each expert.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

ALIGNMENT = 8  # grouped_mm needs rows that are multiples of 16 bytes
MAX_TORCH_EXPERTS = 1023  # its kernel has one thread for each


def has_torch_kernel(device: torch.device, dtype: torch.dtype, shape: tuple[int, ...]) -> bool:
    """True if PyTorch multiplies by a stack of this shape in one kernel, as it does in bf16 on sm_90 and sm_100."""
    if device.type != "cuda" or torch.version.hip or dtype != torch.bfloat16:
        return False
    fits = _is_aligned(shape) and shape[0] <= MAX_TORCH_EXPERTS
    return fits and torch.cuda.get_device_capability(device)[0] in (9, 10)


def suits_triton(device: torch.device) -> bool:
    """False for a GPU before Ampere, on which Triton multiplies without the tensor cores that cuBLAS uses."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


def grouped_matmul(
    rows: Tensor, weights: Tensor, ends: Tensor, bias: Tensor | None = None, *, use_triton: bool = False
) -> Tensor:
    """Multiply each expert's rows by its matrix in `weights` [experts, inputs, outputs], and add its `bias`."""
    rows = _row_major(rows)
    if use_triton and not has_torch_kernel(rows.device, rows.dtype, weights.shape):
        from runner_kernels.triton_ops import grouped

        if bias is not None:
            bias = bias.contiguous()
        with torch.cuda.device_of(rows):
            return grouped.product(rows, weights, ends, bias)

    if _suits_grouped_mm(rows.device, weights.shape):
        out = F.grouped_mm(rows, weights, offs=ends)
    else:
        parts = rows.tensor_split(ends[:-1].tolist())
        out = torch.cat([part @ weight for part, weight in zip(parts, weights.unbind(), strict=True)])
    if bias is not None:
        owners = torch.searchsorted(ends, torch.arange(len(rows), device=ends.device, dtype=ends.dtype), right=True)
        out += bias.to(out.dtype)[owners]
    return out


def grouped_outer_product(
    left: Tensor, right: Tensor, ends: Tensor, dtype: torch.dtype, *, use_triton: bool = False
) -> Tensor:
    """Return `left.T @ right` over each expert's rows, as [experts, left's width, right's width] in `dtype`."""
    left, right = _row_major(left), _row_major(right)
    shape = (len(ends), left.shape[1], right.shape[1])
    if use_triton and not has_torch_kernel(left.device, left.dtype, shape):
        from runner_kernels.triton_ops import grouped

        with torch.cuda.device_of(left):
            return grouped.outer_product(left, right, ends, dtype)

    if _suits_grouped_mm(left.device, shape):
        return F.grouped_mm(left.T, right, offs=ends).to(dtype)
    splits = ends[:-1].tolist()
    pairs = zip(left.tensor_split(splits), right.tensor_split(splits), strict=True)
    return torch.stack([left_part.T @ right_part for left_part, right_part in pairs]).to(dtype)


def _is_aligned(shape: tuple[int, ...]) -> bool:
    """True if grouped_mm takes the matrices of a stack of this shape, and their transposes."""
    return all(size % ALIGNMENT == 0 for size in shape[1:])


def _suits_grouped_mm(device: torch.device, shape: tuple[int, ...]) -> bool:
    """True if grouped_mm accepts a stack of this shape on this device, be it with a kernel or with its own loop."""
    if device.type == "cuda" and (torch.cuda.get_device_capability(device) < (8, 0) or shape[0] > MAX_TORCH_EXPERTS):
        return False
    return _is_aligned(shape)


def _row_major(rows: Tensor) -> Tensor:
    """Return the matrix with the strides that grouped_mm needs.

    `contiguous` is not enough. The gradient of a sum is expanded, and with a single row that counts as contiguous.
    """
    if rows.stride() == (rows.shape[1], 1):
        return rows
    return rows.clone(memory_format=torch.contiguous_format)
