"""TRL finds the hidden states of a model whose class does not name its backbone."""

import pytest

from tests.engines.trl.support import assert_same, on_both, replay_on_packed_engine, replaying
from tests.support.families import FAMILIES


@pytest.fixture
def llama4(tiny):
    return tiny.model("llama4_text", **FAMILIES["llama4"].text)


@pytest.mark.parametrize(
    "settings",
    ["rl_method=sft", *(pytest.param(each, marks=pytest.mark.full) for each in ("adapter=none", "rl_method=kto"))],
)
def test_a_text_only_llama4_takes_the_same_steps_on_both_engines(tiny, llama4, settings):
    assert_same(*on_both(tiny, f"model.path={llama4}", settings), ["loss", "grad_norm"])


@pytest.mark.full
def test_a_text_only_llama4_teaches(tiny, monkeypatch):
    # With the real reach of its chunks and its temperature, which TRL's padding on the left would shift.
    reach = {"attention_chunk_size": 8192, "floor_scale": 8192}
    llama4 = tiny.model("llama4_text", **FAMILIES["llama4"].text | reach)
    replay_on_packed_engine(monkeypatch)
    common = ("rl_method=distill", "rl_method.max_completion_length=6", f"rl_method.teacher={llama4}")
    assert_same(*on_both(tiny, *common, trl=[replaying("distill"), "engine.micro_batch=4"]), ["loss", "grad_norm"])
