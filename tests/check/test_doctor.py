"""`doctor` on a CPU. tests/simulated runs it on a CUDA device."""

import json

from runner_kernels import checks
from tests.support.commands import command


def findings(capsys, *overrides):
    status, out, _ = command(capsys, "doctor", "--json", *overrides)
    return status, {finding["name"]: finding["status"] for finding in json.loads(out)}


def test_it_passes_with_the_heads_of_the_model_that_is_named(capsys):
    status, found = findings(capsys, "model=qwen3-0.6b")
    assert status == 0 and found["attention sdpa, 16 heads of 128"] == "ok"
    assert [name for name, outcome in found.items() if outcome != "ok"] == ["attention flex"]


def test_a_wrong_and_a_broken_kernel_fail(monkeypatch, capsys):
    monkeypatch.setattr(checks, "rope", lambda x, cos, sin: checks.rope_reference(x, sin, cos))
    monkeypatch.setattr(checks, "gated", lambda *_: 1 / 0)
    status, found = findings(capsys)
    assert (status, [name for name, outcome in found.items() if outcome == "failed"]) == (
        1,
        ["kernel swiglu", "kernel rope"],
    )


def test_hardware_that_is_not_there_is_refused(capsys):
    status, _, error = command(capsys, "doctor", "hardware=8xa100")
    assert status == 2 and "hardware-missing" in error
