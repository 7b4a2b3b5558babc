"""The count of both engines' steps, against a count by hand and between a model and its miniature."""

import pytest

from scripts.benchmark.counting import count_engines
from scripts.benchmark.workload import Workload
from tests.support.tiny import WORDS, write_jsonl

HIDDEN, INTERMEDIATE, KEY_WIDTH, LAYERS, RANK, VOCABULARY = 64, 96, 32, 2, 16, 9000
SIZES = {
    "hidden_size": HIDDEN,
    "intermediate_size": INTERMEDIATE,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_hidden_layers": LAYERS,
    "vocab_size": VOCABULARY,
}


def test_trl_is_counted_as_on_a_gpu(tiny, tmp_path):
    """Its head takes the scored tokens alone, and its attention the visible keys, although the answers are padded."""
    prompt, chosen, rejected = 20, 8, 4  # tokens, with an answer's end-of-sequence token
    rows = [
        {"prompt": f"{word} " * prompt, "chosen": " waa" * (chosen - 1), "rejected": " wab" * (rejected - 1)}
        for word in WORDS[2:6]
    ]
    file = write_jsonl(tmp_path / "pairs.jsonl", rows)
    flops = count_engines(Workload("dpo", str(file), 1, 2, (f"model.path={tiny.model(**SIZES)}",)), warm=True)

    length = prompt + chosen
    tokens = 2 * length
    base = HIDDEN * (2 * HIDDEN + 2 * KEY_WIDTH + 3 * INTERMEDIATE)
    adapter = RANK * (9 * HIDDEN + 2 * KEY_WIDTH + 3 * INTERMEDIATE)
    # The first layer's queries, keys and values send no gradient to the frozen embeddings.
    skipped = HIDDEN * (HIDDEN + 2 * KEY_WIDTH) + 3 * RANK * HIDDEN
    # The base runs for the reference, forward and backward. The adapter runs forward, and has two gradients.
    layers = 2 * tokens * (3 * LAYERS * (base + adapter) - skipped)
    head = 2 * (chosen + rejected) * HIDDEN * VOCABULARY * 4  # its backward pass computes the logits again
    padding = chosen - rejected  # these queries see the real keys, and no padding
    scores = sum(range(length + 1)) + sum(range(prompt + rejected + 1)) + padding * (prompt + rejected)
    attention = 4 * scores * 4 * HIDDEN * LAYERS

    parts = flops["trl"]["update_parts"]
    assert flops["trl"]["tokens"] == tokens
    assert parts["head"] == head
    assert parts["products"] == pytest.approx(layers + head, rel=1e-3)
    assert parts["attention"] == pytest.approx(attention, rel=2e-2)  # RoPE's angles are counted with it

    # Ours has a reference pass in every counted step, unless its cache is filled.
    assert flops["packed"]["update_parts"]["head"] == pytest.approx(head * 3 / 4, rel=0.1)
    assert flops["warm"]["update_parts"]["head"] == flops["packed"]["update_parts"]["head"] * 2 / 3


@pytest.mark.full
@pytest.mark.parametrize("case", ["kto adapter=qlora", "reward", "distill rl_method.teacher={model}"])
def test_a_miniature_counts_as_the_model_does(tiny, case):
    model = tiny.model(**SIZES, initializer_range=0.02)
    method, *overrides = case.format(model=model).split()
    if method == "distill":
        overrides.append("rl_method.max_completion_length=6")
    workload = Workload(method, str(tiny.pairs), 2, 1, (f"model.path={model}", *overrides))
    narrow, full = count_engines(workload), count_engines(workload, may_shrink=False)
    assert "shape" in narrow and "shape" not in full
    for engine in ("packed", "trl"):
        assert narrow[engine]["update"] == pytest.approx(full[engine]["update"], rel=0.01)
        assert narrow[engine]["sampling"] == pytest.approx(full[engine]["sampling"], rel=0.01)
        assert bool(narrow[engine]["sampling"]) == workload.samples
