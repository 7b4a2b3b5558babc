"""Under sharding, each process writes and reads its own part of a checkpoint."""

import json
from collections import Counter

import pytest

from runner.launch.run import run
from tests.engines.parallel.test_processes import assert_same_run, copy_as_killed_after_step_2
from tests.support.many import run_together
from tests.support.tiny import column, final_weights, folder_of

COMMON = "rl_method=sft adapter=none train.max_steps=4 train.save_every=2 train.batch_size=8"
METERED = "plugins=[tests.engines.parallel.meter.CheckpointMeter]"


def configs(tiny, processes, *cases):
    hardware = [f"hardware.processes={processes}", "hardware.strategy=fsdp"] if processes > 1 else []
    model = f"model.path={tiny.model(hidden_size=128, intermediate_size=192)}"
    return [tiny.config(*COMMON.split(), model, *hardware, *case.split()) for case in cases]


@pytest.mark.full
def test_four_processes_share_the_bytes_and_any_number_resumes(tiny):
    saved, resumed = configs(tiny, 4, METERED, f"{METERED} train.keep_checkpoints=3")
    (alone,) = configs(tiny, 1, METERED)
    folder = run_together([saved])[0]
    shards = json.loads((folder.checkpoint(2) / "checkpoint.json").read_text())["shards"]
    written = Counter()
    for name, shard in shards.items():
        written[shard["rank"]] += (folder.checkpoint(2) / name).stat().st_size
    assert len(written) == 4 and max(written.values()) <= 0.35 * written.total()
    assert {file.suffix for file in folder.checkpoint(2).iterdir()} == {".json", ".safetensors"}

    for config in (resumed, alone):
        copy_as_killed_after_step_2(folder, folder_of(config))
    run_together([resumed])
    read = [int((folder_of(resumed).path / f"read-{rank}").read_text()) for rank in range(4)]
    assert min(read) > 0.2 * written.total() and max(read) <= 0.35 * written.total()
    assert all(final_weights(folder_of(resumed))[name].equal(weight) for name, weight in final_weights(folder).items())
    run(alone)
    assert_same_run(folder_of(alone), folder, weights=1e-3)


@pytest.mark.full
def test_low_bit_state_and_muon_are_sharded_and_resume_exactly(tiny, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # torchao compiles its update for each shape
    cases = [f"train.optimizer={name}" for name in ("adamw_4bit", "adamw_8bit", "muon")]
    cases.append("train.optimizer=adamw_8bit engine=trl")
    saved, resumed, (exact,) = run_together(configs(tiny, 2, *cases)), configs(tiny, 2, *cases), configs(tiny, 1, "")
    for folder, config in zip(saved, resumed, strict=True):
        copy_as_killed_after_step_2(folder, folder_of(config))
    for folder, again in zip(saved, run_together(resumed), strict=True):
        assert column(again, "seconds")[:2] == column(folder, "seconds")[:2]
        assert all(final_weights(again)[name].equal(weight) for name, weight in final_weights(folder).items())
    run(exact)
    rounded = column(saved[1], "loss")
    assert rounded != column(folder_of(exact), "loss") == pytest.approx(rounded, rel=0.01)
    assert column(saved[3], "loss") == pytest.approx(rounded, rel=1e-3)
    (muon,) = configs(tiny, 1, cases[2])
    run(muon)
    assert column(saved[2], "loss") == pytest.approx(column(folder_of(muon), "loss"), rel=5e-3)  # it iterates in bf16
