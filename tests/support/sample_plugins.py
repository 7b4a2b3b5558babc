from dataclasses import dataclass

from runner import Plugin


class Trainer(Plugin):
    """Doubles TRL's hinge loss, and marks each step's end."""

    def setup(self, config):
        self.folder = config.output_dir

    def trainer_class(self):
        from trl import DPOTrainer

        class Doubled(DPOTrainer):
            def compute_loss(self, model, inputs, return_outputs=False, **options):
                result = super().compute_loss(model, inputs, return_outputs, **options)
                return (2 * result[0], result[1]) if return_outputs else 2 * result

        return Doubled

    def trainer_arguments(self):
        return {"loss_type": ["hinge"]}

    def trainer_callbacks(self):
        from pathlib import Path

        from transformers import TrainerCallback

        folder = Path(self.folder)

        class Marking(TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                (folder / f"mark{state.global_step}").touch()

        return [Marking()]


@dataclass
class Service(Plugin):
    api_key: str = ""
    end_token: str = ""
