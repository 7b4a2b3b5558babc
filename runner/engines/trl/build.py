"""Constructs a job's trainer."""

from typing import Any

from datasets import Dataset
from transformers import PrinterCallback, Trainer
from trl.models import prepare_deepspeed
from trl.trainer.utils import add_fused_lm_head

from runner.core.errors import Refusal, RunFailed
from runner.engines.job import Job
from runner.engines.trl.arguments import make_arguments, run_arguments
from runner.engines.trl.batch_formats import BATCH_FORMATS
from runner.engines.trl.choice import choose
from runner.engines.trl.extra_arguments import argument_problems
from runner.engines.trl.feed import TrlDataFeed
from runner.engines.trl.model import adapter_kept, name_backbone, padding_tokenizer
from runner.engines.trl.online import GivenPrompts, Rewards, TrlRolloutFeed
from runner.engines.trl.rounds import micro_batch_for
from runner.engines.trl.strategies import TrlDdpStrategy
from runner.engines.trl.trainer import BaseTrainer, JobTrainer
from runner.methods.distill import Distill
from runner.methods.online import OnlineMethod
from runner.models.qat import FakeQuantization
from runner.scoring.teacher import fit_head_for_trl, load_teacher
from runner.specs.from_config import config_of
from runner.specs.frozen import thaw


class Builder:
    """Does its checks, and loads any reward model, before the policy loads and before DeepSpeed would shard it."""

    def __init__(self, job: Job) -> None:
        self.job = job
        spec = job.run.trl
        method = job.run.method
        self.choice = choose(method, spec.trainer_class, job.plugins.trainer_class())
        self.extra = job.plugins.trainer_arguments() | thaw(spec.extra_arguments)
        for problem in argument_problems(spec, method, self.choice, self.extra):
            raise problem
        self.rewards = Rewards(job, method) if isinstance(method, OnlineMethod) else None

    def build(self, strategy: TrlDdpStrategy, model: Any, reference: Any) -> Any:
        job = self.job
        spec = job.run.trl
        method = job.run.method
        qat = None
        if job.run.qat:
            qat = FakeQuantization(model, job.run.qat, job.total_steps)
        strategy.before_constructor(model, reference)
        # Offline, the micro-batch that fits train.pack_tokens depends on each step's rows, and may be the smallest.
        padded_row = job.data.longest_sequence + method.reserved_tokens if self.rewards else 2**62
        micro_batch = micro_batch_for(spec.micro_batches, padded_row)
        arguments = run_arguments(spec, method, self.choice, job.total_steps, micro_batch)
        arguments |= strategy.arguments(model) | self.extra
        trainer = (self._online if self.rewards else self._offline)(model, reference, arguments)
        if trainer.accelerator.num_processes != job.world.size:
            raise RunFailed(
                f"Trainer sees {trainer.accelerator.num_processes} of the run's {job.world.size} processes."
            )
        if hasattr(trainer, "aux_loss_coef"):  # ORPO and CPO have no argument for it, and read the model's config
            trainer.aux_loss_coef = spec.router_aux_loss_coef
            trainer.aux_loss_enabled = trainer.aux_loss_coef > 0
        trainer.remove_callback(PrinterCallback)
        trainer.job, trainer.qat, trainer.find_state = job, qat, lambda: strategy.state(trainer)
        strategy.after_constructor(trainer)
        return trainer

    def _offline(self, model: Any, reference: Any, arguments: dict[str, Any]) -> Any:
        batch_format = BATCH_FORMATS[self.choice.recipe.family.name]
        options = {} if reference is None else {"ref_model": reference}
        trainer = self._construct((JobTrainer,), model, arguments, batch_format.stand_in, options)
        trainer.loss_is_scaled_for_ga = False  # for SFT too: each pass gives its own mean
        trainer.feed = TrlDataFeed(self.job, trainer, batch_format)
        return trainer

    def _online(self, model: Any, reference: Any, arguments: dict[str, Any]) -> Any:
        method, rewards = self.job.run.method, self.rewards
        assert isinstance(method, OnlineMethod) and rewards is not None
        rewards.share_stop_tokens(model)
        # These trainers take no reference. With a KL weight they load their own, without revision or init_from.
        arguments = arguments if reference is None else arguments | {"beta": 0.0}
        options: dict[str, Any] = {"reward_funcs": rewards.functions()}
        if isinstance(method, Distill):
            teacher = load_teacher(method, self.job.run.policy, self.job.plugins, self.job.world.device)
            fit_head_for_trl(teacher, model)
            name_backbone(teacher)
            options = {"teacher_model": teacher}
        elif method.reward_weights:
            arguments = arguments | {"reward_weights": method.padded_reward_weights(len(rewards.functions()))}
        trainer = self._construct((JobTrainer, GivenPrompts), model, arguments, [{"prompt": "a"}], options)
        if reference is not None:
            trainer.beta = trainer.args.beta = method.beta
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
        stand_in: list[dict[str, Any]],
        options: dict[str, Any],
    ) -> Any:
        job, theirs = self.job, self.choice.trainer_class
        attributes = {"optimizer_spec": job.run.optimizer, "run_config": config_of(job.run)}
        ours: type[Trainer] = type(theirs.__name__, (*mixins, theirs, BaseTrainer), attributes)
        try:
            with adapter_kept(job, model):
                return ours(
                    model=model,
                    args=make_arguments(self.choice, arguments),
                    train_dataset=Dataset.from_list(stand_in),
                    processing_class=padding_tokenizer(job),
                    callbacks=job.plugins.trainer_callbacks(),
                    **options,
                )
        except (ValueError, NotImplementedError, ImportError) as error:
            raise Refusal(f"{theirs.__name__} refuses this run: {error}") from error
