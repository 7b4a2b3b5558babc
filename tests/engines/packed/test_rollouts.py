"""What the packed feed leaves out of a step, and what it does with another program's samples."""

import random
import threading

import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.utils import pad

from runner.check.rules.base import RULES
from runner.engines.packed import rollouts
from runner.methods.grpo import GRPO
from runner.methods.rloo import RLOO
from runner.rewards.registry import RewardSet
from runner.rewards.samples import Rewarder
from runner.rollout.generator import Episode, Generator
from tests.engines.trl.custom import scripted
from tests.engines.trl.support import CUSTOM, assert_same, shared_metrics
from tests.support.harness import Opened, assert_same_gradients, gradients_of
from tests.support.plain import answer_logps
from tests.support.tiny import column, make_model, make_tokenizer

SHORT = ("rl_method.max_completion_length=6", "rl_method.num_generations=3")
REMOTE = ("rl_method=grpo", *SHORT, "rollout.backend=vllm", "rollout.url=http://127.0.0.1:9")


@pytest.mark.parametrize(
    ("kind", "settings"),
    [(GRPO, "rl_method=grpo"), pytest.param(RLOO, "rl_method=rloo rl_method.beta=0", marks=pytest.mark.full)],
)
def test_leaving_out_completions_without_advantage_changes_nothing_but_the_cost(tiny, monkeypatch, kind, settings):
    run = (
        *settings.split(),
        *SHORT,
        "rl_method.rewards=['regex:^wa']",
        "rl_method.num_iterations=2",
        "train.max_steps=4",
    )
    lean = tiny.train(*run)
    monkeypatch.setattr(kind, "can_skip_zero_advantage", False)
    whole = tiny.train(*run)
    assert_same(whole, lean, shared_metrics(whole, lean), rel=1e-4)
    assert max(column(lean, "clip_ratio")) > 0
    assert sum(column(lean, "tokens")) < 0.8 * sum(column(whole, "tokens"))


def test_rewards_see_special_tokens_but_not_the_stop():
    tokenizer = make_tokenizer()
    sample = Rewarder(RewardSet(), tokenizer, [2]).decode_sample(tokenizer.encode("<system> waa <user> <eos>"))
    assert (sample.text, sample.cut_off) == ("<system> waa <user>", False)


class Elsewhere(Generator):
    """Another program, whose log-probs are those of the untrained model with some noise."""

    is_remote = True

    def __init__(self):
        self.model, self.version, self.calls = make_model(), 0, []

    def update_weights(self):
        self.version += 1

    @torch.no_grad()
    def generate(self, requests, sampling, callbacks=None):
        self.calls.append((requests[0].seed[2], self.version, threading.current_thread() is threading.main_thread()))
        return [[self._episode(index, each, member) for member in range(3)] for index, each in enumerate(requests)]

    def _episode(self, index, request, member):
        ids = scripted(request.prompt.ids, member, 6)
        noise = random.Random(str(ids))
        logps = [logp + noise.gauss(0, 0.3) for logp in answer_logps(self.model, request.prompt.ids, ids).tolist()]
        logps[0] = logps[0] if member else float("nan")
        return Episode(index, member, ids, [True] * len(ids), logps, "stop")


@pytest.fixture
def elsewhere(monkeypatch):
    generator = Elsewhere()
    monkeypatch.setattr(rollouts, "make_policy_generator", lambda *_: generator)
    return generator


@pytest.mark.parametrize(
    "mode",
    [
        "sequence_mask",
        "token_truncate",
        *(pytest.param(m, marks=pytest.mark.full) for m in ("sequence_truncate", "token_mask")),
    ],
)
def test_the_correction_for_the_generators_log_probs_is_that_of_trl(tiny, elsewhere, tmp_path, monkeypatch, mode):
    monkeypatch.delitem(RULES, "rollout-weights")  # the stand-in needs no GPU to take full weights
    keys = {f"vllm_importance_sampling_{k}": v for k, v in {"mode": mode, "clip_min": 0.6, "clip_max": 1.5}.items()}
    settings = [f"rl_method.{key}={value}" for key, value in keys.items()]
    reward = f"rl_method.rewards=['{CUSTOM}:early_words']"
    opened = Opened(tiny, *REMOTE, reward, *settings, "adapter=none", "train.pack_tokens=40")
    metrics, gradients = opened.step()

    rows, model = opened.plan.rows, opened.plain_models()[0]
    arguments = GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, activation_checkpointing=False, **keys)
    stand_in = Dataset.from_list([{"prompt": "a"}])
    trainer = GRPOTrainer(model, lambda **_: [], arguments, stand_in, processing_class=make_tokenizer())
    trainer.use_vllm, trainer.current_gradient_accumulation_steps = True, 1
    prompts, answers = [torch.tensor(r.prompt.ids) for r in rows], [torch.tensor(r.branches[0].ids) for r in rows]
    batch = {
        "prompt_ids": pad(prompts, 0, "left"),
        "prompt_mask": pad(list(map(torch.ones_like, prompts)), 0, "left"),
        "completion_ids": pad(answers),
        "completion_mask": pad(list(map(torch.ones_like, answers))),
        "advantages": torch.tensor([row.branches[0].values["advantage"] for row in rows]),
        "sampling_per_token_logps": pad([torch.tensor(row.branches[0].token_values["generator"]) for row in rows]),
        "num_items_in_batch": torch.tensor(opened.plan.counts["completion_tokens"]),
    }
    loss = trainer.compute_loss(model.train(), batch)
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-3)
    assert_same_gradients(gradients, gradients_of({name: model.get_parameter(name) for name in gradients}))
    logged = [name for name in metrics if name.startswith("sampling/")]
    assert [metrics[name] for name in logged] == pytest.approx([trainer._metrics["train"][n][0] for n in logged], 1e-4)
    assert len(logged) == 4 and 0.1 < metrics["sampling/frac_modified_importance_sampling_ratio"] < 0.9


def test_the_next_batch_is_sampled_ahead_from_the_weights_before_the_update(tiny, elsewhere):
    run = (*REMOTE, f"rl_method.rewards=['{CUSTOM}:early_words']", "train.max_steps=3")
    ahead = tiny.train(*run, "rollout.ahead=true")
    # Each step's version of the weights, and whether the loop waited for it.
    assert elsewhere.calls == [(1, 1, True), (2, 1, False), (3, 2, False)]
    assert tiny.train(*run).samples_file.read_text() == ahead.samples_file.read_text()
    assert elsewhere.calls[3:] == [(1, 4, True), (2, 5, True), (3, 6, True)]
