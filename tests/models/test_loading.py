"""Every way of loading a model goes through one loader, and so gets the same checks and hooks."""

import json
import shutil
from dataclasses import dataclass

import pytest
import torch
from transformers import AutoModelForCausalLM

import runner
from runner.check.resolve import resolve
from runner.core.errors import Refusal, RunFailed
from runner.models.start import find_start
from runner.specs.from_config import policy_spec
from tests.support.commands import plain_model
from tests.support.harness import Opened
from tests.support.tiny import column

IDS = torch.tensor([[3, 10, 25, 40, 2, 4, 12, 31, 7, 2]])
ONLINE = ("rl_method=grpo", "rl_method.num_generations=2", "rl_method.max_completion_length=4", "train.max_steps=1")


class Doubling(runner.Plugin):
    def model_loaded(self, model):
        model.model.norm.weight.data *= 2


@dataclass
class Overwriting(runner.Plugin):
    """Writes other weights into the base's file, without replacing the file."""

    source: str = ""
    target: str = ""
    step: int = 1

    def step_finished(self, line):
        if line["step"] == self.step:
            with open(self.source, "rb") as source, open(self.target, "r+b") as target:  # noqa: PTH123
                shutil.copyfileobj(source, target)


@pytest.fixture
def base(tiny, tmp_path):
    return shutil.copytree(tiny.model(), tmp_path / "base")


def replace_weights(folder, other):
    shutil.copy(other / "model.safetensors", folder)


def test_init_from_and_a_reward_model_refuse_a_base_that_has_changed(tiny, base):
    earlier, reward = (tiny.train(f"model.path={base}", f"rl_method={name}") for name in ("sft", "reward"))
    replace_weights(base, tiny.model(seed=1))
    for overrides in (
        [f"model.path={base}", f"init_from={earlier.path}"],
        [f"model.path={base}", f"init_from={earlier.final}", "adapter=none"],
        [*ONLINE, f"rl_method.rewards=['{reward.path}']"],
    ):
        with pytest.raises(Refusal, match=r"weights in .*base have changed since"):
            resolve(tiny.config(*overrides), launching=True)


def test_init_from_holds_a_hub_model_to_the_commit_that_it_was_trained_on(tiny):
    run, commit = tiny.train("rl_method=sft"), "c0ffee" + "0" * 34
    for file in (run.config_file, run.final / "adapter_config.json"):
        file.write_text(file.read_text().replace(str(tiny.model()), "owner/name"))
    run.inputs_file.write_text(json.dumps({"format_version": 1, "model": commit}))
    start = find_start(policy_spec(tiny.config("model.path=owner/name", f"init_from={run.path}")))
    assert (start.path, start.revision) == ("owner/name", commit)


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_merging_at_the_start_keeps_an_adapter_from_the_weight_tied_to_it(tiny, target):
    tied = tiny.model(tie_word_embeddings=True)
    earlier = tiny.train(f"model.path={tied}", "rl_method=sft", f"adapter.targets=[q_proj,{target}]", "train.lr=0.05")
    expected = plain_model(tied, earlier.final)(input_ids=IDS).logits
    assert not torch.allclose(expected, plain_model(tied)(input_ids=IDS).logits, atol=0.1)
    run = tiny.train(f"model.path={tied}", "adapter=none", f"init_from={earlier.path}", "train.lr=1e-12")
    torch.testing.assert_close(plain_model(run.final)(input_ids=IDS).logits, expected, atol=1e-4, rtol=0)


def test_a_reward_model_is_changed_by_the_plugins_as_in_its_training(tiny):
    doubling = f"plugins=[{__name__}.Doubling]"
    reward = tiny.train("rl_method=reward", doubling)
    turns = {
        "prompts": [[{"role": "user", "content": "waa"}]],
        "completions": [[{"role": "assistant", "content": "wab"}]],
    }
    scores = [
        Opened(tiny, *ONLINE, f"rl_method.rewards=['{reward.path}']", *listed)
        .job.load_rewards()
        .functions[0](**turns)[0]
        for listed in ([doubling], [])
    ]
    assert scores[0] == pytest.approx(2 * scores[1]) and abs(scores[1]) > 1e-3


def test_the_base_that_qat_converts_is_changed_by_the_plugins(tiny):
    run = tiny.train("rl_method=sft", "qat.enabled=true", f"plugins=[{__name__}.Doubling]")
    converted = AutoModelForCausalLM.from_pretrained(run.quantized)
    assert converted.model.norm.weight.tolist() == [2.0] * 32
    assert [path.name for path in run.quantized.iterdir() if path.is_dir()] == []


@pytest.mark.parametrize("adapter", ["lora", "none"])
def test_weights_overwritten_during_a_run_reach_neither_it_nor_the_reference_cache(tiny, base, tmp_path, adapter):
    common = [f"model.path={base}", f"adapter={adapter}", "train.max_steps=4"]
    expected = column(tiny.train(*common, f"cache_dir={tmp_path / 'clean'}"), "loss")
    files = f"source:'{tiny.model(seed=1)}/model.safetensors',target:'{base}/model.safetensors'"
    overwriting, shared = f"plugins=[{{path:{__name__}.Overwriting,{files}}}]", f"cache_dir={tmp_path / 'shared'}"
    assert column(tiny.train(*common, shared, overwriting), "loss") == pytest.approx(expected, abs=1e-5)
    replace_weights(base, tiny.model())
    later = tiny.train(*common, shared)
    assert column(later, "loss") == pytest.approx(expected, abs=1e-5) and not any(column(later, "reference_tokens"))


def test_a_reference_that_loads_after_its_files_were_overwritten_stops_the_run(tiny, base, tmp_path):
    common = [f"model.path={base}", "adapter=none", f"cache_dir={tmp_path / 'cache'}"]
    tiny.train(*common, "train.max_steps=1")  # so that the next run first needs its reference in step 2
    files = f"source:'{tiny.model(seed=1)}/model.safetensors',target:'{base}/model.safetensors'"
    with pytest.raises(RunFailed, match="were written to after this run began"):
        tiny.train(*common, f"plugins=[{{path:{__name__}.Overwriting,{files}}}]")


def test_weights_that_are_cut_short_are_refused(tiny, base):
    run = tiny.train(f"model.path={base}", "rl_method=sft")
    for file in (run.final / "adapter_model.safetensors", base / "model.safetensors"):
        file.write_bytes(file.read_bytes()[:-100])
        if file.parent == base:
            break
        for use in (
            lambda: runner.generate(run.path, "waa"),
            lambda: tiny.train(f"model.path={base}", f"init_from={run.path}"),
        ):
            with pytest.raises(Refusal, match="Cannot load the adapter"):
                use()
    with pytest.raises(Refusal, match="damaged or cut short"):
        tiny.train(f"model.path={base}")
