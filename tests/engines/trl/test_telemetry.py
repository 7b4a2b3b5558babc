"""A run from Python tells the hub nothing, although the caller has not turned telemetry off."""

from huggingface_hub import constants


def test_trls_report_finds_telemetry_off(tiny, monkeypatch):
    was_off = []
    monkeypatch.delenv("CI", raising=False)  # TRL sends nothing there
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setattr(
        "trl.trainer.base_trainer.send_telemetry", lambda *_, **__: was_off.append(constants.HF_HUB_DISABLE_TELEMETRY)
    )
    tiny.train("engine=trl", "rl_method=sft", "train.max_steps=1")
    assert was_off == [True] and not constants.HF_HUB_DISABLE_TELEMETRY
