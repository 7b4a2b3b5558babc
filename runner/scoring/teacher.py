"""The teacher of a distillation: opened, checked against the student, and compared with it token by token."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from runner.config.adapter import AdapterConfig
from runner.config.plugins import Plugins
from runner.config.schema import RunConfig
from runner.core.errors import Refusal
from runner.core.pack import Pack
from runner.methods.distill import Distill
from runner.models.files import read_model_config
from runner.models.start import base_of
from runner.models.trained import TrainedModel
from runner.runs.opening import SavedModel, open_model
from runner.scoring.frozen import FrozenScorer
from runner.scoring.scorer import Scorer

SAME_VOCABULARY = "Distillation compares the two at every token. Choose a teacher of the student's own family."


def open_teacher(config: RunConfig, plugins: Plugins | None = None) -> TrainedModel:
    method = config.rl_method
    assert isinstance(method, Distill) and method.teacher
    is_local = Path(method.teacher).expanduser().exists() or method.teacher.startswith(("/", "~", "."))
    saved = (
        open_model(method.teacher, "rl_method.teacher")
        if is_local
        else SavedModel(Path(method.teacher), None, None, None)
    )
    if is_local and saved.scalar_head:
        raise Refusal(f"rl_method.teacher={method.teacher} is a reward model, which predicts no tokens.")
    if method.teacher_quantization:
        adapter = AdapterConfig(quantization=method.teacher_quantization)
        saved = replace(saved, config=replace(saved.config or RunConfig(), adapter=adapter))
    return TrainedModel(saved, plugins or Plugins(), config.model.trust_remote_code)


def check_teacher(config: RunConfig, tokenizer: Any) -> None:
    """Before any weights load. `tokenizer` is the student's."""
    teacher = open_teacher(config)
    try:
        ours, theirs = tokenizer.get_vocab(), teacher.tokenizer.get_vocab()
    except Refusal as error:
        raise Refusal(
            f"rl_method.teacher={teacher.saved.path} is not a folder, run or hub model that can be opened here. {error}"
        ) from None
    if differing := sorted(ours.items() ^ theirs.items()):
        token = differing[0][0]
        raise Refusal(
            f"The teacher's vocabulary is not the student's: the token {token!r} is {theirs.get(token, 'missing')} "
            f"there and {ours.get(token, 'missing')} here. {SAME_VOCABULARY}"
        )
    start = base_of(teacher.saved)
    stored = read_model_config(config.model.path, config.model.revision), read_model_config(start.base, start.revision)
    sizes = [each.get("vocab_size", 0) for each in stored]
    if min(sizes) >= len(ours):  # otherwise new tokens have yet to widen a head
        _check_sizes(*sizes)


def _check_sizes(student: int, teacher: int) -> None:
    if student != teacher:
        raise Refusal(f"The teacher has a vocabulary of {teacher} and the student one of {student}. {SAME_VOCABULARY}")


def load_teacher(config: RunConfig, plugins: Plugins, device: torch.device, student: Any) -> Any:
    with torch.random.fork_rng(devices=[]):
        teacher = open_teacher(config, plugins).load(device, config.hardware.compute_dtype)
    _check_sizes(*(model.config.get_text_config().vocab_size for model in (student, teacher)))
    return teacher.requires_grad_(False).eval()


class Teacher:
    """Reads the student's own packs, so it too computes a shared prompt once."""

    def __init__(self, config: RunConfig, plugins: Plugins, student: Scorer) -> None:
        assert isinstance(config.rl_method, Distill)
        model = load_teacher(config, plugins, student.device, student.plain_model)
        frozen = FrozenScorer(model, student.dtype, "The teacher")
        for name, scorer in (("student", student), ("teacher", frozen.scorer)):
            if not scorer.layout.plain_head:
                raise Refusal(f"The {name} changes its logits after its head in an unknown way. Set engine=trl.")
        self.scorer, self.regime = frozen.scorer, frozen.scorer.rope
        self.scorer.read_out = lambda pack, hidden: hidden
        assert student.head is not None and self.scorer.head is not None
        self._method, self._student_head, self._head = config.rl_method, student.head, self.scorer.head

    def divergence(self, pack: Pack, hidden: Tensor) -> Tensor:
        """For each of the pack's targets, given the student's hidden states there.

        Logits exist for one chunk of tokens at a time, and are made again for the backward pass.
        """
        with torch.no_grad():
            theirs = self.scorer(pack)[0]
        chunks = zip(hidden.split(self._head.chunk), theirs.split(self._head.chunk), strict=True)
        return torch.cat([checkpoint(self._of_chunk, *chunk, use_reentrant=False) for chunk in chunks])

    def _of_chunk(self, ours: Tensor, theirs: Tensor) -> Tensor:
        with torch.no_grad():
            teacher = self._head.logits(theirs)
        return self._method.divergence(self._student_head.logits(ours), teacher)
