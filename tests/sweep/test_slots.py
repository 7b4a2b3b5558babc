"""How a machine is shared among jobs."""

import pytest

from runner.config.composition.compose import compose
from runner.core.machine import Machine
from runner.sweep.slots import Resources, SlotPool

NODE = Machine(gpus=("A100",) * 8, cpus=32, memory_gib=100)


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")


def started(slots, jobs):
    taken = []
    while jobs[len(taken) :] and (slot := slots.acquire(jobs[len(taken) :])):
        taken.append(slot)
    return taken


def test_eight_jobs_get_a_gpu_and_cores_of_their_own():
    slots = SlotPool(NODE, "auto", range(32))
    taken = started(slots, [Resources(gpus=1)] * 10)
    assert [slot.environment for slot in taken] == [
        {"CUDA_VISIBLE_DEVICES": str(gpu), "OMP_NUM_THREADS": "4"} for gpu in range(8)
    ]
    assert sorted(core for slot in taken for core in slot.cores) == list(range(32))
    slots.release(taken[5])
    assert (slot := slots.acquire([Resources(gpus=1)])) and (slot.gpus, slot.cores) == (taken[5].gpus, taken[5].cores)


def test_only_the_visible_gpus_are_used_and_none_twice(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6,GPU-ab,2")
    taken = started(SlotPool(Machine(gpus=("A100",) * 3), 8, range(8)), [Resources(2, 2), Resources(1), Resources(1)])
    assert [slot.gpus for slot in taken] == [("6", "GPU-ab"), ("2",)]


@pytest.mark.parametrize(
    ("limit", "needs", "cores"),
    [
        ("auto", Resources(), [1, 1, 1, 1]),
        ("auto", Resources(memory_gib=30), [2, 2]),
        ("auto", Resources(cores=3), [4]),
        (1, Resources(), [4]),
        (5, Resources(memory_gib=30), [1] * 5),
    ],
)
def test_jobs_on_the_cpu_are_limited_by_cores_and_memory(limit, needs, cores):
    taken = started(SlotPool(Machine(cpus=4, memory_gib=100), limit, range(4)), [needs] * 6)
    assert [int(slot.environment["OMP_NUM_THREADS"]) for slot in taken] == cores
    assert len({core for slot in taken for core in slot.cores}) == 4


@pytest.mark.parametrize(
    ("overrides", "limit", "jobs", "processes"),
    [
        ([], "auto", 25, 1),
        ([], "auto", 3, 2),
        ([], 1, 25, 8),
        (["hardware=8xa100"], "auto", 25, 8),
        (["hardware.strategy=fsdp"], "auto", 25, None),
    ],
)
def test_a_job_that_names_no_size_gets_its_share_of_the_gpus(overrides, limit, jobs, processes):
    assert SlotPool(NODE, limit).with_gpu_share(compose(overrides), jobs).hardware.processes == processes
