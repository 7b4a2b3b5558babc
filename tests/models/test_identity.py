"""Two runs' starts have the same identity exactly if they give the same outputs."""

import json
import shutil
from dataclasses import dataclass, fields, replace

import pytest
import torch

from runner import Plugin
from runner.check.init_from import inherit_settings
from runner.config.plugins import Plugins
from runner.models.adapters.reference import as_frozen_start
from runner.models.base.files import hash_weights
from runner.models.base.loading import CPU, load_base, training_options
from runner.models.base.spec import BaseModelSpec
from runner.models.start import find_start
from runner.models.vocabulary.embeddings import EMBEDDING
from runner.models.vocabulary.token_rows import TokenRows
from runner.specs.from_config import policy_spec
from tests.models.test_outside_adapters import IDS, logits
from tests.models.test_quantized_start import INT8, quantized

pytestmark = pytest.mark.full

OWN_CODE = """
from transformers import LlamaForCausalLM


class Doubled(LlamaForCausalLM):
    def forward(self, *arguments, **options):
        output = super().forward(*arguments, **options)
        output.logits = 2 * output.logits
        return output
"""


@dataclass
class Scaling(Plugin):
    factor: float = 1.0

    def model_loaded(self, model):
        model.model.norm.weight.data *= self.factor


@dataclass
class Watching(Plugin):
    def step_finished(self, line):
        """Leaves the model alone."""


def start_of(tiny, overrides, **changes):
    """Return the identity and the logits of the model that a run would start from."""
    config = tiny.config(*overrides.split())
    inherit_settings(config)
    policy = policy_spec(config)
    start = replace(find_start(policy, Plugins(config.plugins)), **changes)
    return start.identity(), logits(as_frozen_start(load_base(start, training_options(policy), CPU), start))


def assert_differ(first, second):
    assert not torch.allclose(first[1], second[1], atol=1e-5, rtol=0), "the case must change the outputs"
    assert first[0] != second[0] and first[0].digest() != second[0].digest()


def assert_same(first, second):
    torch.testing.assert_close(first[1], second[1], atol=1e-5, rtol=0)
    assert first[0] == second[0]


def scaling(factor):
    return f"plugins=[{{path:{__name__}.Scaling,factor:{factor}}}]"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("", "adapter=qlora"),
        ("adapter=qlora", "adapter=lora8bit"),
        ("adapter=qlora", "adapter=qlora adapter.quantization=fp4"),
        ("adapter=qlora", "adapter=qlora adapter.double_quant=true"),
        ("adapter=qlora", "adapter=qlora adapter.full_modules=[up_proj]"),
        ("adapter=lora8bit", "adapter=lora8bit adapter.full_modules=[up_proj]"),
        ("", scaling(2)),
        (scaling(2), scaling(3)),
    ],
)
def test_a_setting_that_changes_the_outputs_changes_the_identity(tiny, first, second):
    assert_differ(start_of(tiny, first), start_of(tiny, second))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("", "adapter.r=4 adapter.alpha=1 adapter.targets=[q_proj] train.lr=0.5 train.seed=7 rl_method=sft"),
        ("", "adapter=none"),
        ("", "adapter=dora adapter.full_modules=[up_proj]"),
        ("", f"plugins=[{__name__}.Watching] model.trust_remote_code=true"),
        ("adapter=qlora", "adapter=lora adapter.quantization=nf4 adapter.r=4 adapter.quant_storage=fp32"),
        (
            "adapter=qlora adapter.full_modules=[up_proj,o_proj]",
            "adapter=qlora adapter.full_modules=[o_proj,up_proj]",
        ),
    ],
)
def test_a_setting_that_leaves_the_outputs_leaves_the_identity(tiny, first, second):
    assert_same(start_of(tiny, first), start_of(tiny, second))


def test_the_weights_count_and_their_place_does_not(tiny, tmp_path):
    here = start_of(tiny, "")
    assert here[0].files == hash_weights(tiny.model())  # as both releases wrote it to inputs.json
    assert_same(here, start_of(tiny, f"model.path={shutil.copytree(tiny.model(), tmp_path / 'moved')}"))
    assert_differ(here, start_of(tiny, f"model.path={tiny.model(seed=1)}"))


def test_which_layers_are_quantized_counts(tiny):
    experts = f"model.path={tiny.family('qwen3_moe')} adapter=qlora"
    assert_differ(start_of(tiny, experts), start_of(tiny, f"{experts} adapter.legacy_layers=true"))


def test_how_8_bit_layers_round_their_inputs_counts(tiny, tmp_path):
    """Only a GPU rounds them, so the outputs here cannot show it."""
    assert start_of(tiny, "adapter=lora8bit")[0] != start_of(tiny, "adapter=lora8bit adapter.int8_threshold=6")[0]
    quantized(tiny.model(), INT8).save_pretrained(tmp_path)
    assert start_of(tiny, f"model.path={tmp_path}")[0] != start_of(tiny, f"model.path={tmp_path} adapter=none")[0]


def test_running_the_models_own_code_counts(tiny, tmp_path):
    folder = shutil.copytree(tiny.model(), tmp_path / "own")
    (folder / "doubled.py").write_text(OWN_CODE)
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(settings | {"auto_map": {"AutoModelForCausalLM": "doubled.Doubled"}})
    )
    path = f"model.path={folder}"
    assert_differ(start_of(tiny, path), start_of(tiny, f"{path} model.trust_remote_code=true"))


def test_token_rows_count(tiny):
    settings = BaseModelSpec(path=str(tiny.model())).read_config()

    def with_row(value):
        row = torch.full((1, settings["hidden_size"]), value)
        rows = TokenRows(settings["vocab_size"], [int(IDS[0, 0])], {EMBEDDING: row})
        return start_of(tiny, "", token_rows=rows.to_bytes())

    assert_differ(start_of(tiny, ""), with_row(1.0))
    assert_differ(with_row(1.0), with_row(-1.0))
    assert_same(with_row(1.0), with_row(1.0))


def test_a_starting_adapter_counts_with_the_rounding_that_it_was_trained_under(tiny, tmp_path):
    run = tiny.train("rl_method=sft", "adapter=qlora", "train.lr=0.02")
    continued = start_of(tiny, f"init_from={run.path}")
    assert continued[0].files == f"{hash_weights(tiny.model())}+{hash_weights(run.final)}"
    assert_differ(continued, start_of(tiny, "adapter=qlora"))
    assert continued[0] != start_of(tiny, f"init_from={run.path}", strict_adapter=False)[0]  # it may drop tensors
    assert_same(continued, start_of(tiny, f"init_from={shutil.copytree(run.path, tmp_path / 'moved')}"))
    unquantized = start_of(tiny, f"init_from={run.path} adapter.quantization=none")
    assert_differ(continued, unquantized)
    assert_differ(start_of(tiny, f"init_from={run.path} adapter=none"), unquantized)


def test_each_field_of_the_spec_has_been_weighed_for_the_identity():
    """A new field has to enter `identity` and get a case above, or be listed here as leaving the outputs alone."""
    in_identity = {"path", "revision", "trust_remote_code", "quantization", "dequantized", "plugins", "rounded_as"}
    in_identity |= {"token_rows", "adapter", "strict_adapter"}
    left_out = {"adapter_gets_new_layers", "unconverted_checkpoint"}
    assert {field.name for field in fields(BaseModelSpec)} == in_identity | left_out
