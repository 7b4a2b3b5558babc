"""The TRL engine: a job, run by one of TRL's own trainers."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager

import datasets
from huggingface_hub import constants as hub_constants
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from runner.engines.job import Job
from runner.engines.trl.build import Builder
from runner.engines.trl.model import load_model, load_reference, settings_kept
from runner.engines.trl.strategies import STRATEGIES

# Through these, `accelerate launch` or an earlier job of this process would overrule the config.
ACCELERATE_SWITCHES = ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP", "ACCELERATE_MIXED_PRECISION")


def train(job: Job) -> None:
    with _own_library_state():
        builder = Builder(job)
        strategy = STRATEGIES[job.run.hardware.strategy](job.run.strategy, job.world)
        model = load_model(job, strategy.load_device)
        with settings_kept(model):
            trainer = builder.build(strategy, model, load_reference(job, strategy.load_device))
            with job.recorder.progress(), closing(trainer.feed):
                trainer.train()
    job.save_final(model, trainer.saved_state, lambda: strategy.final_weights(model))


@contextmanager
def _own_library_state() -> Iterator[None]:
    switches = {name: os.environ.pop(name) for name in ACCELERATE_SWITCHES if name in os.environ}
    had_bars = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    # TRL's trainers report the model's architecture and the GPU to the hub. The environment variable that stops
    # this is read once, on import, which in a notebook may be long past.
    was_private, hub_constants.HF_HUB_DISABLE_TELEMETRY = hub_constants.HF_HUB_DISABLE_TELEMETRY, True
    try:
        yield
    finally:
        hub_constants.HF_HUB_DISABLE_TELEMETRY = was_private
        unset_hf_deepspeed_config()  # or the next model that this process loads would be sharded too
        if had_bars:
            datasets.enable_progress_bars()
        for name in ACCELERATE_SWITCHES:
            os.environ.pop(name, None)
        os.environ.update(switches)
