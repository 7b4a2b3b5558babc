"""The sizes that `auto` chooses so that little is computed twice."""

from runner.check.memory.workload import Workload
from runner.check.resolve import resolve
from runner.config.composition.compose import compose
from runner.core.prompt import Prompt
from runner.core.row import Branch, Row
from runner.scoring.layout import DetachedPass

LARGE_STEP = ["model=llama3.1-8b", "train.max_steps=10", "data.max_length=2048", "train.batch_size=16"]


def chosen(*overrides):
    settings = [*LARGE_STEP, "train.gradient_checkpointing=true", "skip_memory_check=true", *overrides]
    return resolve(compose(settings), launching=False).config.train


def test_packs_shrink_before_layers_are_recomputed():
    on_one_gpu = ("rl_method=sft", "hardware=1xa100", "hardware.memory_gib=70")
    auto, large = chosen(*on_one_gpu), chosen(*on_one_gpu, "train.pack_tokens=16384")
    assert (auto.pack_tokens, auto.recomputed_layers) == (8192, 0)
    assert large.recomputed_layers > 0


def test_kto_recomputes_no_layer_to_spare_its_prompts_less_than_that():
    train = chosen("rl_method=kto", "hardware=1xa100", "hardware.memory_gib=80")
    assert train.recomputed_layers == 0 and train.held_tokens >= train.pack_tokens


def test_mismatched_completions_do_not_count_as_activations():
    rows = [
        Row(Prompt([first, 2]), [Branch("own", [3] * 11), Branch("other", [4] * 11, detached=True)])
        for first in range(4)
    ]
    workload = Workload(13, 13, 1, [rows])

    def tokens(held, detached_pass):
        config = compose(["rl_method=kto", "hardware=cpu", "train.pack_tokens=24", f"train.held_tokens={held}"])
        return workload.largest_pass(config, detached_pass).tokens

    assert tokens(1000, None) == 4 * 24
    assert tokens(1000, DetachedPass(1, 0.0)) == 4 * 12
    assert tokens(0, DetachedPass(1, 0.0)) == 24  # two of the rows that do not wait share a pack
