"""Writes the table in docs/models.md, from a miniature of every causal language model in transformers.

    python scripts/write_models_doc.py [--results FILE] [--again] [MODEL_TYPE ...]

Each is saved, loaded as a run with LoRA loads it, and probed. Its log-probs and gradients on rows that are longer than
its windows are then compared with its own forward pass. Results are kept in FILE, so a later call does only the rest.
"""

import argparse
import json
import logging
import re
import resource
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from runner.config.composition.compose import compose
from runner.config.schema import RunConfig
from runner.core.pack import build_pack
from runner.core.prompt import Prompt
from runner.core.row import Branch, Row
from runner.models.base.spec import BaseModelSpec
from runner.models.fusion.applying import apply_kernels
from runner.models.policy import PolicyLoader
from runner.scoring.layout import Layout
from runner.scoring.miniature import miniature
from runner.scoring.probe import probe
from runner.scoring.scorer import Scorer, scores_by_role
from runner.specs.from_config import kernels_spec, policy_spec

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
MARK = "<!-- scripts/write_models_doc.py writes what follows -->"
CPU = torch.device("cpu")
MEMORY_LIMIT = 6 << 30
TOLERANCE = 1e-3
OUTCOMES = {
    "shared": "shared prompts",
    "linears": "shared in linear layers",
    "alone": "one sequence at a time",
    "fails": "does not train",
    "wrong": "wrong",
    "untested": "untested",
}

# Every length at which a model changes its ways is set beyond the probe's rows, and well within the rows checked here.
REACH = 24
LENGTHS = (
    r"window(_size|_len)?$|attention_chunk_size|^chunk_size|floor_scale|n_floor|^index_topk$|indexer_budget|rel_extent"
    r"|original_max_position|local_attention$|num_local_tokens"
)
# Where a config's defaults describe no causal language model, or lack a kind of layer that real checkpoints have.
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1}
# Gemma's scores are not divided by the heads' width. With wide random heads, rounding alone passes the tolerance.
NARROW = {"head_dim": 16, "global_head_dim": 32}
SETTINGS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "big_bird": {"attention_type": "original_full"},
    "gemma3n_text": {"num_hidden_layers": 10, "num_kv_shared_layers": 5, "head_dim": 16},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": EXPERTS,
    "dots1": EXPERTS,
    "gemma4_unified": {"text_config": NARROW},
    "gemma4_unified_text": NARROW,
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2": {"full_attn_idxs": [1]},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": 2 * ["conv", "full_attention"]},
    "ministral": {"head_dim": 128},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "nemotron": {"num_key_value_heads": 8},
}


def with_short_reach(settings: dict[Any, Any]) -> dict[Any, Any]:
    """Return a model's settings with every window and similar length cut to `REACH`."""
    shortened = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            value = with_short_reach(value)
        elif type(value) is int and re.search(LENGTHS, str(key)):
            value = min(value, REACH)
        shortened[key] = value
    return shortened


def build(model_type: str) -> Any:
    """Return a small random model of this architecture."""
    config = AutoConfig.for_model(model_type, **SETTINGS.get(model_type, {}))
    settings = with_short_reach(config.to_dict())
    if hasattr(config, "is_decoder"):
        settings["is_decoder"] = True
    model = miniature(type(config).from_dict(settings), towers=True)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.min() == parameter.max():  # a norm or a bias that does nothing could be dropped unnoticed
                parameter += 0.1 * (float(parameter.max()) or 1.0) * torch.randn_like(parameter)
    return model


def long_rows() -> list[Row]:
    """Return three trees, of which two share an opening. Branches begin inside and beyond the first window."""
    rng = np.random.default_rng(0)

    def ids(count: int) -> list[int]:
        """Return this many random tokens."""
        return rng.integers(4, 100, count).tolist()

    system = ids(9)
    return [
        Row(Prompt(prompt), [Branch("first", ids(first)), Branch("second", ids(second))])
        for prompt, first, second in ((system + ids(30), 18, 5), (system + ids(5), 3, 40), (ids(4), 6, 2))
    ]


def examine(folder: Path, config: RunConfig) -> tuple[str, str]:
    """Probe the saved model and compare it with its own forward pass. Return a key of `OUTCOMES`, and the reason."""
    model = PolicyLoader(policy_spec(config), BaseModelSpec(path=str(folder)), None).load(CPU, "eager").train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with torch.no_grad():
        for parameter in trained:
            parameter += 0.02 * torch.randn_like(parameter)

    def with_gradient(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the values, and the gradient of their sum as one vector."""
        gradients = torch.autograd.grad(values.sum(), trained, materialize_grads=True)
        return values.detach(), torch.cat([gradient.flatten() for gradient in gradients])

    def alone(row: Row, branch: Branch) -> torch.Tensor:
        """Return a branch's log-probs from the model's own forward pass."""
        ids = torch.tensor(row.prompt.ids + branch.ids)
        logps = model(input_ids=ids[None], use_cache=False).logits[0, :-1].log_softmax(-1)
        return logps.gather(-1, ids[1:, None])[len(row.prompt) - 1 :, 0]

    rows = long_rows()
    expected = with_gradient(torch.cat([alone(row, row.branches[side]) for side in (0, 1) for row in rows]))
    kernels = apply_kernels(model, kernels_spec(config.kernels), device=CPU, dtype=torch.float32)
    scorer = Scorer(model, CPU, fused_head=kernels.fused_head)
    probe(scorer)
    scorer.min_tokens_saved = 30  # the longest prompt becomes a trunk, and the others do not
    pack = build_pack(rows, shared=scorer.layout.takes_trees)
    scores = scores_by_role(pack, scorer(pack)[0])
    actual = with_gradient(torch.cat([scores["first"].logps, scores["second"].logps]))
    errors = [float((ours - plain).norm() / plain.norm()) for ours, plain in zip(actual, expected, strict=True)]
    if not all(error < TOLERANCE for error in errors):
        return "wrong", f"log-probs are off by {errors[0]:.1e} and gradients by {errors[1]:.1e}, with {scorer.layout}"
    layout = scorer.layout
    if not layout.shared and not re.search(r"differ by 0\.", layout.reason or ""):  # that little is rounding
        scorer.dtype = torch.bfloat16
        scorer.set_layout(Layout())
        probe(scorer)
        if scorer.layout.shared or scorer.layout.takes_trees > layout.takes_trees:
            return "wrong", f"in bf16 the probe overlooks that {layout.reason}"

    reason = layout.reason or ""
    if layout.shared:
        return "shared", reason
    if layout.shared_linears:
        return "linears", reason
    return "alone", reason


def result_for(model_type: str, config: RunConfig) -> tuple[str, str]:
    """Build and examine one architecture. Return a key of `OUTCOMES`, and the reason."""
    with tempfile.TemporaryDirectory() as folder:
        outcome = "untested"
        try:
            build(model_type).save_pretrained(folder)
            outcome = "fails"
            return examine(Path(folder), config)
        except Exception as error:
            logging.debug("%s failed.", model_type, exc_info=True)
            return outcome, f"{type(error).__name__}: {' '.join(str(error).replace(folder, 'it').split())[:160]}"


def table(results: dict[str, list[str]]) -> str:
    """Return the Markdown that sums up the outcome and reason of each architecture."""
    counts = Counter(outcome for outcome, _ in results.values())
    built = len(results) - counts["untested"]
    sharing = counts["shared"] + counts["linears"]

    def share(count: int) -> str:
        """Return a count with its share of the architectures that could be built."""
        return f"{count} ({count / built:.0%})"

    lines = [
        f"Of {len(results)} architectures in transformers {transformers.__version__}, {built} could be built small.",
        f"Of those, {share(sharing + counts['alone'])} train and {share(sharing)} share prompts: "
        f"{share(counts['shared'])} throughout, and {share(counts['linears'])} in their linear layers.",
        "",
        "| layout | why | `model_type` |",
        "| --- | --- | --- |",
    ]
    for outcome, name in OUTCOMES.items():
        by_reason: dict[str, list[str]] = {}
        for model_type, (found, reason) in sorted(results.items()):
            if found != outcome:
                continue
            if outcome == "untested":
                reason = "it could not be built small"
            elif outcome in ("linears", "alone"):
                reason = re.sub(r" \(.*| by \d.*", "", reason)  # without its details, so that like ones share a row
            by_reason.setdefault(reason.replace("|", "/"), []).append(model_type)
        lines += [f"| {name} | {reason} | {', '.join(types)} |" for reason, types in sorted(by_reason.items())]
    return "\n".join(lines)


def main() -> int:
    """Examine the architectures that have no result yet, and write the page once all have one."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_types", nargs="*", help="examine these again, whatever is kept")
    parser.add_argument("--results", type=Path, default=Path("outputs/models.json"))
    parser.add_argument("--again", action="store_true", help="examine again all that do not share prompts")
    parser.add_argument("--verbose", action="store_true", help="print tracebacks")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))  # an error, not a killed machine
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    logging.basicConfig(level=logging.DEBUG if options.verbose else logging.ERROR)

    results = {}
    if options.results.exists():
        results = json.loads(options.results.read_text())
    kept = {name for name, (outcome, _) in results.items() if outcome == "shared" or not options.again}
    config = compose(["adapter=lora", "hardware=cpu", "hardware.dtypes=[fp32]"])
    options.results.parent.mkdir(parents=True, exist_ok=True)
    for model_type in options.model_types or sorted(set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) - kept):
        results[model_type] = result_for(model_type, config)
        print(model_type, *results[model_type], flush=True)
        options.results.write_text(json.dumps(results, indent=1))
    if set(results) >= set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        PAGE.write_text(f"{PAGE.read_text().partition(MARK)[0]}{MARK}\n\n{table(results)}\n")
    return int(any(outcome == "wrong" for outcome, _ in results.values()))


if __name__ == "__main__":
    sys.exit(main())
