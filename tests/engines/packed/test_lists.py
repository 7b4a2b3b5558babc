"""Methods on pairs train on lists of answers: each answer once, and every prompt with the same weight."""

from dataclasses import dataclass, replace

import pytest
import torch

from runner import Loss, Method, Plugin
from runner.check.resolve import resolve
from runner.core.errors import Refusal
from runner.core.row import Branch
from runner.engines.packed.setup import build_engine
from runner.scoring.layout import Layout
from runner.scoring.scorer import Scorer
from tests.engines.packed.test_exactness import SETTINGS
from tests.methods.support import methods_of
from tests.support import harness
from tests.support.harness import Opened, assert_same_gradients, gradients_of
from tests.support.lists import FOUR_ANSWERS, list_data, list_loss
from tests.support.plain import answer_logps
from tests.support.tiny import column

ONE_PACK = "train.pack_tokens=1000"
# It holds any one pair of `LONG`'s and the shorter lists, so a step has both whole lists and lists in parts.
SMALL_PACKS = "train.pack_tokens=44"
LONG = {"scores": ([0, 1], [2, 0, 1], [4, 1, 3, 1, 0, 2, 5, 0, 3, 6], [3, 0, 2, 1]), "prompt_words": (3, 8)}
PLUGIN = f"plugins=[{__name__}.Methods]"


@dataclass
class Hinge(Method):
    """Written as docs/plugins.md shows, with no thought of lists."""

    name: str = "hinge"
    beta: float = 0.1
    margin: float = 1.0

    @property
    def uses_reference(self):
        return True

    def loss(self, scores, statistic):
        gap = self.beta * (scores["chosen"].log_ratio - scores["rejected"].log_ratio)
        return Loss({"rows": (self.margin - gap).relu().sum()}, metrics={"gap": gap})


@dataclass
class Baseline(Method):
    """Its loss is the step's statistic: the mean log-prob of the rejected answers."""

    name: str = "baseline"
    has_statistic = True

    def rows(self, groups, max_length):
        rows = super().rows(groups, max_length)
        return [
            replace(row, branches=[*row.branches, Branch("baseline", row.branches[1].ids, detached=True)])
            for row in rows
        ]

    def statistic(self, scores):
        return scores["baseline"].total if "baseline" in scores else None

    def loss(self, scores, statistic):
        return Loss({"rows": (0 * scores["chosen"].total + statistic).sum()})


@dataclass
class Filtering(Hinge):
    name: str = "filtering"

    def rows(self, groups, max_length):
        return super().rows(groups[1:], max_length)


@dataclass
class Methods(Plugin):
    def methods(self):
        return [Hinge, Baseline, Filtering]


def assert_equals_formula(opened):
    metrics, gradients = opened.step()
    policy, reference = opened.plain_models()
    loss = list_loss(opened.config.rl_method, policy, reference, opened.groups)
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert_same_gradients(gradients, gradients_of({name: policy.get_parameter(name) for name in opened.parameters}))
    return metrics


def weighted_mean(groups, of_pair):
    """The mean over prompts of the mean over their pairs of `of_pair(prompt, chosen, rejected)`."""
    total = 0.0
    for group in groups:
        for pair in group.preference_pairs:
            sides = [group.completions[side].ids for side in pair]
            total += float(of_pair(group.prompt.ids, *sides)) / len(group.preference_pairs)
    return total / len(groups)


@pytest.mark.parametrize(
    "method",
    ["dpo", "hinge", *(pytest.param(name, marks=pytest.mark.full) for name in methods_of("pairs") if name != "dpo")],
)
def test_unequal_lists_with_ties(tiny, tmp_path, method):
    data = list_data(tmp_path, count=6)
    opened = Opened(tiny, PLUGIN, f"rl_method={method}", data, ONE_PACK, *SETTINGS.get(method, []))
    assert sorted(len(group.preference_pairs) for group in opened.groups) == [1, 2, 3, 5, 6, 8]
    assert assert_equals_formula(opened)["tokens"] == sum(group.tokens for group in opened.groups)


@pytest.mark.parametrize(
    "method", ["orpo", *(pytest.param(name, marks=pytest.mark.full) for name in ("dpo", "reward"))]
)
def test_a_list_that_is_longer_than_a_pack_is_trained_in_parts(tiny, tmp_path, method):
    data = list_data(tmp_path, count=6, **LONG)
    opened = Opened(tiny, f"rl_method={method}", data, SMALL_PACKS, *SETTINGS[method])
    assert_equals_formula(opened)
    plan = opened.plan
    assert plan.long_lists and any(pack.pairs for pack in plan.packs)
    assert max(map(len, [*plan.packs, *plan.part_packs])) <= 44


@pytest.mark.full
def test_both_passes_over_a_part_draw_the_same_dropout(tiny, tmp_path, monkeypatch):
    data = list_data(tmp_path, count=6, **LONG)
    opened = Opened(tiny, "rl_method=simpo", data, SMALL_PACKS, "adapter.dropout=0.5")
    forward, passes = Scorer.forward, []

    def recording(self, pack):
        logps, balance = forward(self, pack)
        passes.append((pack, logps.detach()))
        return logps, balance

    monkeypatch.setattr(Scorer, "forward", recording)
    opened.step()
    part = opened.plan.part_packs[0]
    first, second = (logps for pack, logps in passes if pack is part)
    torch.testing.assert_close(first, second)
    assert not torch.allclose(first, forward(opened.engine.strategy.scorer, part)[0], atol=1e-3)


def test_metrics_weigh_every_prompt_the_same(tiny, tmp_path):
    opened = Opened(tiny, "rl_method=cpo", list_data(tmp_path, count=6), "train.pack_tokens=70")
    metrics, _ = opened.step()
    policy = opened.plain_models()[0].requires_grad_(False)

    def margin(prompt, chosen, rejected):
        return 0.1 * (answer_logps(policy, prompt, chosen).sum() - answer_logps(policy, prompt, rejected).sum())

    assert metrics["rewards/margins"] == pytest.approx(weighted_mean(opened.groups, margin), rel=1e-4)
    accuracy = weighted_mean(opened.groups, lambda *pair: margin(*pair) > 0)
    assert metrics["rewards/accuracies"] == pytest.approx(accuracy, rel=1e-5)


@pytest.mark.full
def test_a_plugins_statistic_weighs_every_prompt_the_same(tiny, tmp_path):
    data = list_data(tmp_path, count=6)
    opened = Opened(tiny, PLUGIN, "rl_method=baseline", data, "train.pack_tokens=70", "train.held_tokens=0")
    policy = opened.plain_models()[0].requires_grad_(False)
    expected = weighted_mean(opened.groups, lambda prompt, _, rejected: answer_logps(policy, prompt, rejected).sum())
    assert opened.step()[0]["loss"] == pytest.approx(expected, rel=1e-4)
    assert opened.plan.statistic_packs


def test_a_plugin_whose_rows_cannot_be_merged_is_refused_with_a_fix(tiny, tmp_path):
    settings = [PLUGIN, "rl_method=filtering", list_data(tmp_path)]
    with pytest.raises(Refusal, match=r"(?s)cannot train on lists.*data\.pairs=best_worst"):
        resolve(tiny.config(*settings), launching=False)
    resolve(tiny.config(*settings, "data.pairs=best_worst"), launching=False)


@pytest.mark.full
def test_the_reference_scores_each_answer_once_and_then_reads_its_cache(tiny, tmp_path):
    settings = [list_data(tmp_path, FOUR_ANSWERS), f"cache_dir={tmp_path / 'cache'}", "train.warmup=0"]
    first, second = tiny.train(*settings), tiny.train(*settings)
    assert column(first, "reference_tokens") == [0, column(first, "tokens")[1]]  # at first the policy stands in
    assert column(second, "reference_tokens") == [0, 0]
    assert column(second, "loss") == pytest.approx(column(first, "loss"), rel=1e-5)
    assert column(first, "rows") == [6, 6]


@pytest.mark.full
def test_a_run_in_parts_equals_the_run_on_whole_lists(tiny, tmp_path):
    settings = [list_data(tmp_path, **LONG), "data.eval_fraction=0.3", "train.max_steps=3", "rl_method.rpo_alpha=0.5"]
    whole = tiny.train(*settings, ONE_PACK, f"cache_dir={tmp_path / 'whole'}")
    in_parts = tiny.train(*settings, SMALL_PACKS, f"cache_dir={tmp_path / 'parts'}")
    assert sum(column(in_parts, "tokens")) > 1.2 * sum(column(whole, "tokens"))
    for key in ("loss", "grad_norm", "rewards/margins", "eval/loss", "eval/rewards/margins"):
        assert column(in_parts, key) == pytest.approx(column(whole, key), rel=1e-3, abs=1e-6), key


@pytest.mark.full
def test_out_of_memory_a_single_list_is_cut_into_parts(tiny, tmp_path, monkeypatch):
    data = list_data(tmp_path, [range(8)], prompt_words=(3, 3), answer_words=(6, 6))
    settings = ["rl_method=simpo", data, "train.batch_size=1", "train.shrink_packs=true"]
    expected, forward = tiny.train(*settings), Scorer.forward
    limit = 30

    def short_of_memory(self, pack):
        if self.training and torch.is_grad_enabled() and "chosen" in pack.roles and len(pack) > limit:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return forward(self, pack)

    monkeypatch.setattr(Scorer, "forward", short_of_memory)
    assert column(tiny.train(*settings), "loss") == pytest.approx(column(expected, "loss"), rel=1e-4)
    limit = 5  # not even one answer fits, and the retries must end
    with pytest.raises(Exception, match="out of memory"):
        tiny.train(*settings)


@pytest.mark.full
def test_auto_keeps_a_list_whole_if_it_fits_and_else_splits_it(tiny, tmp_path):
    data = list_data(tmp_path, [range(40)], count=6, answer_words=(100, 100))

    def planned(gib):
        return resolve(tiny.config(data, f"hardware.memory_gib={gib}"), launching=False)

    roomy, tight = planned(8), planned(1)
    assert roomy.config.train.pack_tokens == roomy.facts.longest_row > 4000
    assert tight.memory.estimate.tokens <= tight.config.train.pack_tokens < 3000
    assert tight.memory.estimate.total < tight.memory.available


@pytest.mark.full
@pytest.mark.parametrize("packing", [ONE_PACK, SMALL_PACKS])
def test_one_sequence_at_a_time(tiny, tmp_path, monkeypatch, packing):
    layout = Layout(shared=False, reason="this test says so")
    monkeypatch.setattr(harness, "build_engine", lambda job: build_engine(job, layout))
    opened = Opened(tiny, "rl_method=orpo", list_data(tmp_path, count=6, **LONG), packing)
    metrics = assert_equals_formula(opened)
    if packing == ONE_PACK:
        sequences = [len(group.prompt) + len(answer.ids) for group in opened.groups for answer in group.completions]
        # A plain pair's chosen answer is computed a second time, as ORPO's transcript.
        pairs = [group for group in opened.groups if len(group.completions) == 2]
        sequences += [len(group.prompt) + len(group.completions[0].ids) for group in pairs]
        assert metrics["tokens"] == sum(sequences)


@pytest.mark.full
@pytest.mark.parametrize("packing", [ONE_PACK, SMALL_PACKS])
@pytest.mark.parametrize("name", ["bloom", "qwen3_5"])  # attention of its own, and recurrent layers
def test_models_that_share_less(tiny, tmp_path, name, packing):
    model = tiny.model(name) if name == "bloom" else tiny.family(name)
    settings = [f"model.path={model}", list_data(tmp_path, count=6, **LONG), packing, "rl_method.rpo_alpha=0.5"]
    assert_equals_formula(Opened(tiny, *settings))


@pytest.mark.full
@pytest.mark.parametrize("packing", [ONE_PACK, SMALL_PACKS])
def test_the_router_loss_counts_once_for_a_prompt(tiny, tmp_path, packing):
    settings = [f"model.path={tiny.model('mixtral')}", list_data(tmp_path, count=6, **LONG), packing, "adapter=none"]
    without, _ = Opened(tiny, *settings).step()
    metrics, _ = Opened(tiny, *settings, "model.router_aux_loss_coef=0.5").step()
    assert metrics["loss"] == pytest.approx(without["loss"] + 0.5 * metrics["aux_loss"], rel=1e-4)
