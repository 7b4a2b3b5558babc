"""Measures the host's memory without mapped files: tensors, and what torch's allocator does not see."""

import ctypes
import gc
import threading
import tracemalloc
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
from torch.nn.modules.module import register_module_parameter_registration_hook

from tests.simulated.counters import DEVICE, _library, measure_memory


class _MallocInfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    ]


_libc = ctypes.CDLL(None)
_libc.mallinfo2.restype = _MallocInfo


def _heap_bytes():
    """What any library in any thread has from malloc. The simulated device's tensors are among it."""
    info = _libc.mallinfo2()
    return info.uordblks + info.hblkhd


@dataclass
class Peaks:
    host: int = 0
    device: int = 0


@contextmanager
def measure_peaks():
    """Yields the `Peaks` of the block, which are filled in as it ends.

    The host's is the larger of two measures. One adds the peak of Python's and NumPy's memory to that of the tensors,
    and misses nothing that is brief. The other asks malloc whenever a module gets a weight, and misses no library.
    """
    peaks = Peaks()
    gc.collect()
    heap_at_start = _heap_bytes()
    device_at_start = _library.live_bytes(DEVICE)

    def sample(*_):
        heap = _heap_bytes() - heap_at_start - tracemalloc.get_tracemalloc_memory()
        peaks.host = max(peaks.host, heap - (_library.live_bytes(DEVICE) - device_at_start))

    tracemalloc.start()
    try:
        with measure_memory() as (host, device), register_module_parameter_registration_hook(sample):
            yield peaks
            sample()
        peaks.host = max(peaks.host, host.peak + tracemalloc.get_traced_memory()[1])
        peaks.device = device.peak
    finally:
        tracemalloc.stop()


@contextmanager
def measure_resident():
    """Yields samples of how far the process's anonymous resident memory has grown, with the simulated device in it."""

    def anonymous():
        memory = process.memory_info()
        return memory.rss - memory.shared

    def watch():
        while not ended.wait(0.002):
            samples.append(anonymous() - at_start)

    process, ended, samples = psutil.Process(), threading.Event(), []
    gc.collect()
    _libc.malloc_trim(0)  # or the block could grow into memory that is resident already
    at_start = anonymous()
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield samples
    finally:
        ended.set()
        watcher.join()
