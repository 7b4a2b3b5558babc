"""FlexAttention is chosen by the GPU, and used only where its kernel has passed a trial."""

import logging

import pytest
import torch

import runner_kernels.attention.backends as kernels
from runner.config.composition.compose import compose
from runner.core.pack import build_pack
from runner.core.prompt import Prompt
from runner.core.row import Branch, Row
from runner.engines.packed.layout import attention_backend
from runner.scoring.probe import probe
from runner.scoring.scorer import Scorer
from runner.specs.from_config import packed_spec
from tests.kernels.support import use_flex_with_gradients
from tests.scoring.faults import stand_in_for_flex
from tests.support.families import make_family
from tests.support.harness import assert_same_gradients, gradients_of
from tests.support.tiny import make_model

CPU = torch.device("cpu")


def step(model, backend, prompt=20):
    """Gradients on a pack, with checkpointing, after the probe."""
    model.activation_checkpointing_enable({"use_reentrant": False})
    scorer = Scorer(model, CPU, backend=backend).train()
    probe(scorer)
    assert all(weight.grad is None for weight in model.parameters())
    row = Row(Prompt([6 + index % 50 for index in range(prompt)]), [Branch("a", [7, 8, 9]), Branch("b", [10, 11])])
    scorer(build_pack([row]))[0].sum().backward()
    return scorer, gradients_of(dict(model.named_parameters()))


@pytest.mark.parametrize("fault", [None, "forward", "backward", "nan", "nan gradient", "wrong"])
def test_a_faulty_kernel_gives_way_to_sdpa(monkeypatch, caplog, fault):
    monkeypatch.setattr(kernels, "flex_tree_attention", stand_in_for_flex(fault))
    scorer, gradients = step(make_model(), "flex")
    after = torch.get_rng_state()
    assert scorer.backend == ("sdpa" if fault else "flex")
    assert caplog.text.count("FlexAttention failed its check") == bool(fault)
    assert_same_gradients(gradients, step(make_model(), "sdpa")[1])
    assert torch.equal(after, torch.get_rng_state())


@pytest.mark.parametrize("fault", [None, "backward"])
def test_a_new_length_is_tried_and_told(monkeypatch, caplog, fault):
    caplog.set_level(logging.INFO, "runner")
    monkeypatch.setattr(kernels, "flex_tree_attention", stand_in_for_flex(fault, from_length=513))
    scorer, gradients = step(make_model(), "flex", prompt=520)
    assert scorer.backend == "flex"
    assert caplog.text.count("Compiling FlexAttention for packs of up to 1024 tokens, with gradients") == 1
    assert caplog.text.count("FlexAttention failed its check") == bool(fault)
    assert_same_gradients(gradients, step(make_model(), "sdpa", prompt=520)[1])


def test_only_the_layers_with_the_widest_heads_use_sdpa(monkeypatch):
    widths, flex = set(), stand_in_for_flex()
    monkeypatch.setattr(kernels, "flex_tree_attention", lambda q, *rest: widths.add(q.shape[-1]) or flex(q, *rest))
    scorer, _ = step(make_family("gemma4", 64, global_head_dim=512), "flex")
    assert scorer.layout.shared and widths == {8}


@pytest.mark.full
def test_sinks_train_through_flex_attention_itself(monkeypatch):
    use_flex_with_gradients(monkeypatch)
    scorer, gradients = step(make_family("gpt_oss", 64), "flex")
    assert scorer.backend == "flex"
    assert_same_gradients(gradients, step(make_family("gpt_oss", 64), "sdpa")[1])


@pytest.mark.parametrize(
    ("capability", "overrides", "backend"),
    [((7, 5), [], "sdpa"), ((8, 0), [], "flex"), ((9, 0), ["model.keep_dropout=true"], "sdpa")],
)
def test_the_gpu_chooses_the_backend(monkeypatch, capability, overrides, backend):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert attention_backend(packed_spec(compose(overrides)).attention, torch.device("cuda")) == backend
