"""Counts the operations and launches of one training step on the simulated device, on the paths that a GPU takes.

    python -m tests.simulated.step_counts rl_method=kto adapter=qlora [--layers 32] [--lines 20] [--profile] [--json]

The model is a narrow Llama in bf16, since a layer's launches do not depend on its width. The step is one pack of two
rows, with a reference pass if the method has one.
"""

from tests.simulated.device import launches, operations, triton_kernels  # isort: skip  # it must come before torch

import argparse
import cProfile
import json
import pstats
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path

import torch

import runner
from tests.simulated.counters import PRODUCT, host_clock
from tests.support.tiny import Tiny

RUN = "hardware=1xa100 hardware.cpus=null hardware.host_memory_gib=null model.attention=flex train.batch_size=2"
# The first two steps differ from the others: the policy stands in for the reference, and the optimizer has no state.
COUNTED_STEP = 3
LLAMA_3_VOCABULARY = 128256
PROFILED_PACKAGES = ("transformers", "peft", "bitsandbytes", "optim")


@dataclass
class StepCounts:
    """A step's counts by source line and operator, and the profile of its Python calls."""

    operations: Counter = field(default_factory=Counter)
    launches: Counter = field(default_factory=Counter)
    profile: cProfile.Profile | None = None


_counts = StepCounts()
_counting = ExitStack()


@dataclass
class StepCounter(runner.Plugin):
    """Counts the last step. The probe and the first step take the torch paths, whose results are real."""

    def step_finished(self, line):
        if line["step"] == 1:
            _counting.enter_context(triton_kernels(compute=False))
        elif line["step"] == COUNTED_STEP - 1:
            if _counts.profile:  # which follows one thread
                _counting.enter_context(torch.autograd.set_multithreading_enabled(False))
                _counting.enter_context(_counts.profile)
            operations.clear()
            launches.clear()
        elif line["step"] == COUNTED_STEP:
            _counting.close()
            _counts.operations, _counts.launches = operations.copy(), launches.copy()


def step_overrides(tiny, layers, vocabulary=64):
    """Return the overrides of a run on an A100, with a model of so many layers."""
    model = tiny.model(num_hidden_layers=layers, vocab_size=vocabulary, hidden_size=64, intermediate_size=128)
    return [*RUN.split(), f"model.path={model}"]


def count_step(tiny, *overrides, layers, vocabulary=64, profile=False):
    """Train a model of so many layers for a few steps, and return the `StepCounts` of the last."""
    _counts.profile = cProfile.Profile(host_clock) if profile else None
    own = [f"train.max_steps={COUNTED_STEP}", f"plugins=[{__name__}.StepCounter]"]
    with _counting, tempfile.TemporaryDirectory() as cache:  # so that no reference's values are cached
        tiny.train(*step_overrides(tiny, layers, vocabulary), *own, f"cache_dir={cache}", *overrides)
    return StepCounts(_counts.operations, _counts.launches, _counts.profile)


def show_profile(profile, lines):
    """Print the functions that took the most time with all that they call.

    The profiler inflates every time, and FlexAttention's also holds the dispatch of a graph that a GPU would compile.
    """
    found = [
        (seconds, calls, f"{file.rpartition('site-packages/')[2]}:{line} {name}")
        for (file, line, name), (_, calls, _, seconds, _) in pstats.Stats(profile).stats.items()
        if file.startswith(PRODUCT) or any(f"/{package}/" in file for package in PROFILED_PACKAGES)
    ]
    print("\nThe host's time without the simulation, in ms and calls:")
    for seconds, calls, name in sorted(found, reverse=True)[:lines]:
        print(f"{1000 * seconds:8.1f} {calls:7,}  {name}")


def main():
    """Print the counts of the step that the command line describes."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--vocabulary", type=int, default=LLAMA_3_VOCABULARY)
    parser.add_argument("--lines", type=int, default=20, help="how many source lines to show")
    parser.add_argument("--profile", action="store_true", help="also profile the host's Python")
    parser.add_argument("--json", action="store_true", help="print only the totals, as JSON")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root, redirect_stdout(sys.stderr):
        sizes = {"layers": options.layers, "vocabulary": options.vocabulary}
        counts = count_step(Tiny(Path(root)), *options.overrides, **sizes, profile=options.profile)
    if options.json:
        print(json.dumps({"launches": counts.launches.total(), "operations": counts.operations.total()}))
        return
    print(f"{counts.launches.total():,} launches, {counts.operations.total():,} operations with views and allocations")
    for (line, operator), count in counts.launches.most_common(options.lines):
        print(f"{count:7,}  {operator:28} {line}")
    if counts.profile:
        show_profile(counts.profile, options.lines)


if __name__ == "__main__":
    main()
