"""Samples from a server give about the gradient that the policy's own samples give, or the run stops."""

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM

from runner.config.migrations import keep_former_values
from runner.config.storage import load_config, to_yaml
from runner.core.errors import RunFailed
from runner.engines.feed import CollapseWatch
from runner.engines.packed import rollouts
from runner.engines.trl.arguments import run_arguments
from runner.engines.trl.choice import choose_trainer
from runner.methods.grpo import GRPO, MEAN_WEIGHT
from runner.rollout.generator import Episode, Generator
from runner.specs.from_config import trl_spec
from tests.support.harness import Opened, assert_same_gradients
from tests.support.tiny import column, folder_of

SERVER = ("rollout.backend=vllm", "rollout.url=http://127.0.0.1:9")
SEQUENCE_MASK = "rl_method.vllm_importance_sampling_mode=sequence_mask"
SHORT = ("rl_method=grpo", "rl_method.rewards=['regex:wa']", "rl_method.max_completion_length=6", "train.batch_size=2")
WIDE_VOCABULARY = {"vocab_size": 2048}  # so that a random model seldom stops early


def long_completions(tiny):
    return [
        *(f"model.path={tiny.model(**WIDE_VOCABULARY)}", "train.max_steps=1", "train.batch_size=2"),
        *("rl_method=grpo", "rl_method.rewards=['regex:wa']", "rl_method.max_completion_length=256"),
    ]


class PlainServer(Generator):
    """Samples the unquantized base with plain transformers. Like vLLM, it gives log-probs from after `top_p`."""

    is_remote = True

    def __init__(self, folder):
        self.model = AutoModelForCausalLM.from_pretrained(folder)

    def update_weights(self):
        pass

    def generate(self, requests, sampling, callbacks=None):
        torch.manual_seed(0)
        return [self._group(index, request, sampling) for index, request in enumerate(requests)]

    def _group(self, index, request, sampling):
        settings = {"do_sample": True, "top_k": 0, "top_p": sampling.top_p, "eos_token_id": None}
        prompts = torch.tensor([request.prompt.ids] * 8)
        output = self.model.generate(
            prompts, max_new_tokens=256, output_scores=True, return_dict_in_generate=True, **settings
        )
        logps = self.model.compute_transition_scores(output.sequences, output.scores, normalize_logits=True).tolist()
        ids = output.sequences[:, prompts.shape[1] :].tolist()
        return [Episode(index, member, ids[member], [True] * 256, logps[member], "length") for member in range(8)]


def use_plain_server(tiny, monkeypatch):
    monkeypatch.setattr(rollouts, "make_policy_generator", lambda *_: PlainServer(tiny.model(**WIDE_VOCABULARY)))


@pytest.mark.parametrize("setting", ["rl_method.top_p=0.9", pytest.param("adapter=qlora", marks=pytest.mark.full)])
def test_the_gradient_over_256_tokens_is_that_of_native_sampling(tiny, monkeypatch, setting):
    (native,) = column(tiny.train(*long_completions(tiny), setting), "grad_norm")
    use_plain_server(tiny, monkeypatch)
    served = tiny.train(*long_completions(tiny), setting, *SERVER)
    assert column(served, "sampling/sampling_logp_difference/mean")[0] > 0.05
    assert native / 2 < column(served, "grad_norm")[0] < native * 2


def test_a_run_whose_weights_collapse_is_saved_and_stopped(tiny, monkeypatch):
    use_plain_server(tiny, monkeypatch)
    overrides = [*long_completions(tiny), "rl_method.top_p=0.9", *SERVER, SEQUENCE_MASK, "train.max_steps=3"]
    overrides.append(f"output_dir={tiny.root / 'collapsed'}")
    with pytest.raises(RunFailed, match=r"collapsed.*in step 1.*mode=token_truncate"):
        tiny.train(*overrides)
    folder = folder_of(tiny.config(*overrides))
    assert folder.checkpoint_steps() == [1] and not folder.final.exists()


def test_a_late_collapse_has_to_last_and_a_low_top_p_is_none():
    watch = CollapseWatch(GRPO())
    for step, weight in enumerate([1.0, 0.0, 0.0, 0.9, 0.0, 0.0], 1):
        watch.check(step, {MEAN_WEIGHT: weight})
    watch.check(7, {})  # no completion had an advantage
    with pytest.raises(RunFailed, match="in step 8"):
        watch.check(8, {MEAN_WEIGHT: 0.05})
    CollapseWatch(GRPO(top_p=0.05)).check(1, {MEAN_WEIGHT: 0.06})


def test_cispo_has_the_plain_policy_gradient_on_fresh_samples(tiny):
    """Every ratio is 1 then, which a cap below 1 would cut."""
    _, expected = Opened(tiny, *SHORT).step()
    metrics, gradients = Opened(tiny, *SHORT, "rl_method.loss_type=cispo").step()
    assert_same_gradients(gradients, expected)
    assert metrics["cispo_clip_ratio"] == 0


def test_trl_is_given_our_defaults(tiny):
    config = tiny.config(*SHORT, "engine=trl", "engine.vllm.mode=server", "rl_method.loss_type=cispo")
    arguments = run_arguments(trl_spec(config), config.rl_method, choose_trainer(config.rl_method, None, None), 1, 1)
    assert (arguments["vllm_importance_sampling_mode"], arguments["epsilon_high"]) == ("token_truncate", 5)


def test_a_stored_run_keeps_its_correction_and_its_cap(tiny, tmp_path):
    config = tiny.config(*SHORT, *SERVER, "rl_method.loss_type=cispo")
    stored = yaml.safe_load(to_yaml(config))
    del stored["rl_method"]["cispo_cap"]
    stored["rl_method"]["vllm_importance_sampling_mode"] = "sequence_mask"
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(stored))
    keep_former_values(config, earlier := load_config(tmp_path / "config.yaml"))
    assert config == earlier
    assert (config.rl_method.vllm_importance_sampling_mode, config.rl_method.ratio_cap) == ("sequence_mask", 0.2)
