"""Tells whether an error means that a device has run out of memory."""

import sys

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
    torch = sys.modules.get("torch")  # the launcher does not import it
    while error is not None:
        if torch and isinstance(error, torch.OutOfMemoryError):
            return True
        if isinstance(error, RuntimeError) and any(text in str(error) for text in DEVICE_MEMORY_TEXTS):
            return True
        error = error.__cause__
    return False
