"""Tells whether an error means that a device has run out of memory."""

import sys

from runner.core.errors import causes

# CUDA's libraries and NCCL give this cause only as text.
DEVICE_MEMORY_TEXTS = (
    "CUDA out of memory",
    "CUDA error: out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "Triton Error [CUDA]: out of memory",
    "Cuda failure 2 'out of memory'",
    "Cuda failure 'out of memory'",
)


def is_out_of_device_memory(error: BaseException | None) -> bool:
    """True if the error, or one that it was raised from, says that a device has run out of memory."""
    return any(map(says_out_of_device_memory, causes(error)))


def says_out_of_device_memory(error: BaseException) -> bool:
    """True if this error itself says that a device has run out of memory."""
    torch = sys.modules.get("torch")  # the launcher does not import it
    if torch and isinstance(error, torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(text in str(error) for text in DEVICE_MEMORY_TEXTS)
