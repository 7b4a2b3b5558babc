import torch

from runner_kernels import checks
from scripts import bench_kernels, check_gpu


def test_the_gpu_check_passes_in_smoke_mode(tmp_path, capsys):
    assert check_gpu.main(["--smoke", "--only", "kernels", "--json", str(tmp_path / "found.json")]) == 0
    assert "| DPO step | ok |" in capsys.readouterr().out


def test_the_gpu_check_reports_a_wrong_and_a_broken_kernel(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(checks, "rope", lambda x, cos, sin: checks.rope_reference(x, sin, cos))
    monkeypatch.setattr(checks, "gated", lambda *_: 1 / 0)
    assert check_gpu.main(["--smoke", "--only", "kernels", "--json", str(tmp_path / "found.json")]) == 1
    assert "Failed: swiglu; rope; DPO step" in capsys.readouterr().out


def test_the_gpu_check_refuses_without_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert check_gpu.main([]) == 2
    assert "no CUDA GPU" in capsys.readouterr().err


def test_the_benchmark_prints_both_tables(capsys):
    bench_kernels.main(["--smoke"])
    out = capsys.readouterr().out
    assert "| attention |" in out and "| all but onednn |" in out
