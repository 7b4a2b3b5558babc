"""The TRL engine: builds one of TRL's own trainers for a job, and runs it."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import datasets
from datasets import Dataset
from huggingface_hub import constants as hub_constants
from transformers import PrinterCallback, Trainer
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from trl.models import prepare_deepspeed
from trl.trainer.utils import add_fused_lm_head

from runner.core.errors import Refusal, RunFailed
from runner.engines.job import Job
from runner.engines.trl.arguments import make_arguments, run_arguments
from runner.engines.trl.batch_formats import BATCH_FORMATS
from runner.engines.trl.choice import choose_trainer
from runner.engines.trl.extra_arguments import argument_problems
from runner.engines.trl.feed import TrlDataFeed
from runner.engines.trl.model import (
    fix_base_model_prefix,
    load_model,
    load_reference,
    padding_tokenizer,
    preserving_adapter,
    preserving_settings,
)
from runner.engines.trl.online import GivenPrompts, Rewards, TrlRolloutFeed
from runner.engines.trl.rounds import micro_batch_size
from runner.engines.trl.strategies import STRATEGIES, TrlDdpStrategy
from runner.engines.trl.trainer import BaseTrainer, JobTrainer
from runner.methods.distill import Distill
from runner.methods.online import OnlineMethod
from runner.models.qat import FakeQuantization
from runner.scoring.teacher import fit_head_for_trl, load_teacher
from runner.specs.from_config import config_from_run
from runner.specs.frozen import thaw

# Through these, `accelerate launch` or an earlier job of this process would overrule the config.
ACCELERATE_SWITCHES = ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP", "ACCELERATE_MIXED_PRECISION")


def train(job: Job) -> None:
    """Load the model, train it with TRL's trainer, and save it."""
    with _isolated_library_state():
        builder = TrainerBuilder(job)
        strategy = STRATEGIES[job.run.hardware.strategy](job.run.strategy, job.world)
        model = load_model(job, strategy.load_device)
        with preserving_settings(model):
            trainer = builder.build(strategy, model, load_reference(job, strategy.load_device))
            with job.recorder.progress(), closing(trainer.feed):
                trainer.train()
    job.save_final(model, trainer.saved_state, lambda: strategy.gather_weights(model))


@contextmanager
def _isolated_library_state() -> Iterator[None]:
    """Set the global state of accelerate, datasets and the hub for a run, and restore it afterwards."""
    switches = {name: os.environ.pop(name) for name in ACCELERATE_SWITCHES if name in os.environ}
    had_bars = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    # TRL's trainers report the model's architecture and the GPU to the hub. The environment variable that stops
    # this is read once, on import, which in a notebook may be long past.
    was_private = hub_constants.HF_HUB_DISABLE_TELEMETRY
    hub_constants.HF_HUB_DISABLE_TELEMETRY = True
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


class TrainerBuilder:
    """Constructs a job's trainer.

    Making one checks the arguments and loads any reward model, which has to happen before the policy loads and before
    DeepSpeed would shard it.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        spec = job.run.trl
        method = job.run.method
        self.choice = choose_trainer(method, spec.trainer_class, job.plugins.trainer_class())
        self.extra_arguments = job.plugins.trainer_arguments() | thaw(spec.extra_arguments)
        for problem in argument_problems(spec, method, self.choice, self.extra_arguments):
            raise problem
        self.rewards: Rewards | None = None
        if isinstance(method, OnlineMethod):
            self.rewards = Rewards(job, method)

    def build(self, strategy: TrlDdpStrategy, model: Any, reference: Any) -> Any:
        """Return the trainer, ready to train. `reference` is None unless it is a separate model."""
        job = self.job
        spec = job.run.trl
        method = job.run.method
        qat = None
        if job.run.qat:
            qat = FakeQuantization(model, job.run.qat, job.total_steps)
        strategy.before_constructor(model, reference)

        # Offline, the micro-batch that fits train.pack_tokens depends on each step's rows, and may be the smallest.
        padded_row = 2**62
        if self.rewards:
            padded_row = job.data.longest_sequence + method.reserved_tokens
        micro_batch = micro_batch_size(spec.micro_batches, padded_row)
        arguments = run_arguments(spec, method, self.choice, job.total_steps, micro_batch)
        arguments |= strategy.arguments(model) | self.extra_arguments
        if self.rewards:
            trainer = self._online_trainer(model, reference, arguments)
        else:
            trainer = self._offline_trainer(model, reference, arguments)

        if trainer.accelerator.num_processes != job.world.size:
            raise RunFailed(
                f"Trainer sees {trainer.accelerator.num_processes} of the run's {job.world.size} processes."
            )
        if hasattr(trainer, "aux_loss_coef"):  # ORPO and CPO have no argument for it, and read the model's config
            trainer.aux_loss_coef = spec.router_aux_loss_coef
            trainer.aux_loss_enabled = trainer.aux_loss_coef > 0
        trainer.remove_callback(PrinterCallback)
        trainer.job = job
        trainer.qat = qat
        trainer.find_state = lambda: strategy.state(trainer)
        strategy.after_constructor(trainer)
        return trainer

    def _offline_trainer(self, model: Any, reference: Any, arguments: dict[str, Any]) -> Any:
        """Return the trainer of a method whose completions are in the data, with its feed."""
        batch_format = BATCH_FORMATS[self.choice.recipe.family.name]
        options = {}
        if reference is not None:
            options["ref_model"] = reference
        trainer = self._construct((JobTrainer,), model, arguments, batch_format.placeholder_rows, options)
        trainer.loss_is_scaled_for_ga = False  # for SFT too: each pass gives its own mean
        trainer.feed = TrlDataFeed(self.job, trainer, batch_format)
        return trainer

    def _online_trainer(self, model: Any, reference: Any, arguments: dict[str, Any]) -> Any:
        """Return the trainer of a method that samples, with its feed and its reference or teacher."""
        method = self.job.run.method
        rewards = self.rewards
        assert isinstance(method, OnlineMethod) and rewards is not None
        rewards.share_stop_tokens(model)
        # These trainers take no reference. With a KL weight they load their own, without revision or init_from.
        if reference is not None:
            arguments = arguments | {"beta": 0.0}
        options: dict[str, Any] = {"reward_funcs": rewards.functions()}
        if isinstance(method, Distill):
            teacher = load_teacher(method, self.job.run.policy, self.job.plugins, self.job.world.device)
            fit_head_for_trl(teacher, model)
            fix_base_model_prefix(teacher)
            options = {"teacher_model": teacher}
        elif method.reward_weights:
            arguments = arguments | {"reward_weights": method.padded_reward_weights(len(rewards.functions()))}
        trainer = self._construct((JobTrainer, GivenPrompts), model, arguments, [{"prompt": "a"}], options)

        if reference is not None:
            trainer.beta = method.beta
            trainer.args.beta = method.beta
            add_fused_lm_head(reference, temperature=method.temperature)
            if trainer.is_deepspeed_enabled:
                trainer.ref_model = prepare_deepspeed(reference, trainer.accelerator)
            else:
                trainer.ref_model = trainer.accelerator.prepare_model(reference, evaluation_mode=True)
        trainer.feed = TrlRolloutFeed(self.job, trainer, method, rewards)
        return trainer

    def _construct(
        self,
        mixins: tuple[type, ...],
        model: Any,
        arguments: dict[str, Any],
        placeholder_rows: list[dict[str, Any]],
        options: dict[str, Any],
    ) -> Any:
        """Return an instance of the chosen trainer class, with `mixins` before it and `BaseTrainer` after it.

        Refuse the run if TRL rejects its arguments.
        """
        job = self.job
        trainer_class = self.choice.trainer_class
        attributes = {"optimizer_spec": job.run.optimizer, "run_config": config_from_run(job.run)}
        subclass: type[Trainer] = type(trainer_class.__name__, (*mixins, trainer_class, BaseTrainer), attributes)
        try:
            with preserving_adapter(job, model):
                return subclass(
                    model=model,
                    args=make_arguments(self.choice, arguments),
                    train_dataset=Dataset.from_list(placeholder_rows),
                    processing_class=padding_tokenizer(job),
                    callbacks=job.plugins.trainer_callbacks(),
                    **options,
                )
        except (ValueError, NotImplementedError, ImportError) as error:
            raise Refusal(f"{trainer_class.__name__} refuses this run: {error}") from error
