"""Trainer classes, rewards and plugins as a user would write them."""

import json
import os
import random
import signal
from dataclasses import dataclass
from pathlib import Path

from transformers import TrainerCallback
from trl import DistillationTrainer, DPOTrainer, GRPOTrainer, RLOOTrainer

from runner.config.plugins import Plugin
from runner.methods.base import Method

END = 2


def scripted(prompt_ids, index, limit):
    """The completion that both engines are given. One that reaches `limit` is cut off."""
    rng = random.Random(f"{prompt_ids} {index}")
    return [*rng.choices(range(6, 64), k=rng.randint(1, limit + 1)), END][:limit]


class Replaying:
    def _generate_single_turn(self, prompt_ids, images, multimodal_fields, num_generations):
        first = self.accelerator.process_index * len(prompt_ids)
        completions = [
            scripted(ids, (first + row) % num_generations, self.max_completion_length)
            for row, ids in enumerate(prompt_ids)
        ]
        return (completions, None, None) if isinstance(self, GRPOTrainer) else completions


class ReplayingGRPO(Replaying, GRPOTrainer):
    pass


class ReplayingRLOO(Replaying, RLOOTrainer):
    pass


class ReplayingDistillation(DistillationTrainer):
    def _generate_single_turn(self, prompt_ids, images, multimodal_fields):
        size, first = self.run_config.rl_method.num_generations, self.accelerator.process_index * len(prompt_ids)
        return [scripted(ids, (first + row) % size, self.max_completion_length) for row, ids in enumerate(prompt_ids)]


def early_words(completion_ids):
    return [sum(token < 30 for token in ids) / len(ids) for ids in completion_ids]


def sometimes(completion_ids):
    return [None if ids[0] % 4 == 0 else float(len(ids)) for ids in completion_ids]


class Doubled(DPOTrainer):
    def compute_loss(self, *arguments, **options):
        return 2 * super().compute_loss(*arguments, **options)


class NotFiniteAtStepTwo(DPOTrainer):
    def compute_loss(self, *arguments, **options):
        return super().compute_loss(*arguments, **options) / (self.state.global_step != 1)


class GradientNotFinite(DPOTrainer):
    def compute_loss(self, *arguments, **options):
        loss = super().compute_loss(*arguments, **options)
        return loss + (loss - loss.detach()).sqrt()


class OwnRows(DPOTrainer):
    def get_train_dataloader(self):
        return super().get_train_dataloader()


@dataclass
class Hinge(Method):
    name: str = "hinge"
    beta: float = 0.5

    @property
    def uses_reference(self):
        return True


@dataclass
class HingePlugin(Plugin):
    def methods(self):
        return [Hinge]

    def trainer_class(self):
        return Doubled

    def trainer_arguments(self):
        return {"loss_type": "hinge"}


@dataclass
class Watcher(Plugin, TrainerCallback):
    """Notes what the trainer looks like at each step, and asks the run to stop after step `stop_at`."""

    stop_at: int = 0

    def trainer_callbacks(self):
        return [self]

    def on_step_begin(self, args, state, control, model, **_):
        if state.global_step + 1 == self.stop_at:
            os.kill(os.getpid(), signal.SIGTERM)
        weight = next(parameter for parameter in model.parameters() if parameter.requires_grad)
        seen = {
            "adapters": list(getattr(model, "peft_config", [])),
            "weight": "ZeRO-3" if hasattr(weight, "ds_id") else type(weight).__name__,
            "checkpointing": model.is_activation_checkpointing,
        }
        if state.is_world_process_zero:
            with (Path(args.output_dir) / "seen.jsonl").open("a") as file:
                file.write(json.dumps(seen) + "\n")
