"""Loads an export with plain transformers, and compares its outputs with the trained model's.

The yardstick is the model that training started from: an export keeps the training if it is much nearer to the
trained model than the start is. All three compute in fp32, so that only their weights differ. They are loaded one
after another on the CPU, and only their logits on a few rows are kept.
"""

import gc
import logging
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runner.core.errors import Refusal, RowError
from runner.core.machine import GIB, detect_machine
from runner.core.row import shared_length
from runner.core.wording import counted
from runner.inference.prompting import Prompter
from runner.models.adapters.attaching import virtual_tokens
from runner.models.base.loading import CPU, plain_model
from runner.models.base.precision import compute_in_fp32, restore_full_modules, restore_wide_tensors, stored_dtype
from runner.models.base.quantization import disable_eval_shortcuts
from runner.models.base.spec import BaseModelSpec
from runner.models.shape import UnknownShape, read_shape
from runner.publishing.card.loading import LoadingCode
from runner.rendering.messages import Message, TextOrMessages

log = logging.getLogger(__name__)

# An export keeps the training if its distance from the trained model is at most this share of the start's.
# Both measures are quadratic, so that is a tenth of the change in the logits.
KEPT_SHARE = 0.01
ROUNDING_NOISE = 1e-9  # what another order of the same fp32 operations can give
BROKEN_DISTANCE = 1e-4  # more than any rounding explains in an export that should be exact

SMALL_GIB = 0.1  # below this, collecting garbage takes longer than loading a model
TEXTS, FEWEST_TEXTS = 12, 4
OPENING_TOKENS, PROMPT_TOKENS, ANSWER_TOKENS, FEWEST_COMPARED = 16, 112, 48, 16
BUILT_IN = (
    ("What is 17 + 25?", "It is 42, because 17 + 20 is 37, and 5 more make 42."),
    ("Why is the sky blue?", "Air scatters short wavelengths more than long ones, so blue light comes from all sides."),
    ("Write a function that doubles a number.", "Here it is in Python:\n\ndef double(x):\n    return 2 * x"),
    (
        "I missed my train. What can I do?",
        "I am sorry to hear that. Ask whether your ticket is valid for the next one.",
    ),
)


@dataclass(frozen=True)
class CheckedText:
    ids: list[int]
    compared: int  # how many of its last positions are compared


@dataclass(frozen=True)
class ExportDistance:
    """How far an export and the start are from the trained model."""

    measure: str
    distance: float
    start_distance: float | None  # None if the start is not known
    compared_on: str

    @property
    def keeps_training(self) -> bool:
        return self.distance <= max(KEPT_SHARE * (self.start_distance or 0), ROUNDING_NOISE)

    @property
    def is_broken(self) -> bool:
        return not self.keeps_training and self.distance > BROKEN_DISTANCE

    def __str__(self) -> str:
        text = f"is at a {self.measure} of {self.distance:.2g} from the trained model"
        if self.start_distance is not None:
            text += f", where the start is at {self.start_distance:.2g}"
        return f"{text} (on {self.compared_on})"


class ExportCheck:
    """The trained model's logits on a few rows, and the start's distance from them."""

    def __init__(self, prompter: Prompter) -> None:
        trained = prompter.trained
        self._scores = trained.saved.scalar_head
        self._base = trained.files()
        self._size_gib = _size_in_fp32(self._base, trained.trust_remote_code, self._scores)
        self._fits_in_fp32 = self._size_gib <= detect_machine().memory_gib / 2  # or it is widened a block at a time
        if trained.policy.quantization.is_quantized:  # the rounding depends on the dtype that it starts from
            self._dtype = trained.policy.compute_dtype
        else:
            self._dtype = "fp32" if self._fits_in_fp32 else stored_dtype(self._base.path, self._base.revision)
        log.info("Running the trained model and its start on a few rows, to check the export against them.")

        model = trained.load(CPU, self._dtype)
        texts, self._origin = _texts(prompter)
        self._samples = [_fitted(sample, model) for sample in texts]
        self._logits = self._run(model)
        del model
        self._free_memory()
        self.start_distance: float | None = None
        if trained.knows_start:
            try:
                self.start_distance = self._distance(self._run(trained.load_start(CPU, self._dtype)))
            except Refusal as error:
                log.warning("The start cannot be loaded, so only an exact export counts as right. %s", error)
        self._free_memory()

    def compare(self, folder: Path, loading: LoadingCode, dtype: str | None) -> ExportDistance:
        """Load `folder` with the code of its card. `dtype` is that of its weights, or None for an adapter."""
        self._free_memory()
        is_widened = self._fits_in_fp32 and self._dtype == "fp32"
        loaded_in = self._dtype if dtype is None or is_widened else dtype
        names: dict[str, Any] = {"__name__": __name__}
        exec(loading.code(str(folder), loaded_in, device="cpu"), names)
        model = names.pop("model").eval()
        names.clear()
        disable_eval_shortcuts(model)
        files = BaseModelSpec(path=str(folder)) if dtype else replace(self._base, adapter=folder)
        distance = self._distance(self._run(model, files))
        del model
        self._free_memory()
        measure = "mean squared difference in scores" if self._scores else "KL"
        return ExportDistance(measure, distance, self.start_distance, self._origin)

    def _free_memory(self) -> None:
        """Free the last model before the next is loaded. Hooks and wrappers hold it in cycles of references."""
        if self._size_gib > SMALL_GIB:
            gc.collect()

    @torch.no_grad()
    def _run(self, model: Any, files: BaseModelSpec | None = None) -> list[Tensor]:
        """Return the logits on the samples, with the weights exactly as the model's files have them."""
        files = files or plain_model(model).base_spec
        restore_wide_tensors(model, files)
        if files.adapter:
            restore_full_modules(model, files.adapter)
        compute_in_fp32(model)
        found = []
        for sample in self._samples:
            logits = model(input_ids=torch.tensor([sample.ids]), use_cache=False).logits[0]
            found.append((logits if self._scores else logits[-sample.compared :]).float().clone())
        return found

    def _distance(self, others: list[Tensor]) -> float:
        """Return the mean KL of a token from the trained model's, or the mean squared difference of the scores."""
        distances = []
        for ours, theirs in zip(self._logits, others, strict=True):
            if self._scores:
                distances.append((ours - theirs).double().square())
                continue
            shared = min(ours.shape[1], theirs.shape[1])  # a start may lack the adapter's new tokens
            logps, other_logps = (logits[:, :shared].double().log_softmax(1) for logits in (ours, theirs))
            distances.append(torch.where(logps.isneginf(), 0, logps.exp() * (logps - other_logps)).sum(1))
        mean = float(torch.cat(distances).mean())
        return math.inf if math.isnan(mean) else max(mean, 0.0)


def _size_in_fp32(base: BaseModelSpec, trust_remote_code: bool, scalar_head: bool) -> float:
    """Return the model's size in GiB. One that cannot be measured is taken to be large."""
    try:
        return 4 * read_shape(base, trust_remote_code).base_parameters(scalar_head) / GIB
    except UnknownShape:
        return math.inf


def _texts(prompter: Prompter) -> tuple[list[CheckedText], str]:
    """Return the samples, and words for them. They are the run's first rows, where those are on this machine."""
    own: list[tuple[TextOrMessages, TextOrMessages | None]] = []
    with suppress(Refusal):
        for example in islice(prompter.local_examples(), TEXTS):
            own += [(example.prompt, answer) for answer in example.answers] or [(example.prompt, None)]
    samples = _samples(prompter, own[:TEXTS])
    if len(samples) >= FEWEST_TEXTS:
        return samples, f"{counted(len(samples), 'text')} of the run"

    chats: list[tuple[TextOrMessages, TextOrMessages | None]] = [
        ([Message("user", question)], [Message("assistant", answer)]) for question, answer in BUILT_IN
    ]
    built_in = _samples(prompter, chats) if prompter.is_chat else []
    built_in = built_in or _samples(prompter, [(question, f" {answer}") for question, answer in BUILT_IN])
    of_run = f"{counted(len(samples), 'text')} of the run and " if samples else ""
    return samples + built_in, of_run + counted(len(built_in), "built-in text")


def _samples(prompter: Prompter, texts: list[tuple[TextOrMessages, TextOrMessages | None]]) -> list[CheckedText]:
    """Tokenize prompts with their answers, and cut the middle out of a long prompt and the end off a long answer."""
    samples = []
    for prompt, answer in texts:
        try:
            prompt_ids = prompter.renderer.render_prompt(prompt).ids
            ids = prompt_ids if answer is None else prompter.renderer.answered_ids(prompt, answer)
        except RowError:
            continue
        start = shared_length(prompt_ids, ids)
        opening, rest = ids[:start][:OPENING_TOKENS], ids[:start][OPENING_TOKENS:]
        answer_ids = ids[start:][:ANSWER_TOKENS]
        if ids:
            samples.append(
                CheckedText(opening + rest[-PROMPT_TOKENS:] + answer_ids, max(len(answer_ids), FEWEST_COMPARED))
            )
    return samples


def _fitted(sample: CheckedText, model: Any) -> CheckedText:
    """Keep to the model's context and vocabulary, which a tokenizer may exceed."""
    config = plain_model(model).config.get_text_config()
    ids = [token for token in sample.ids if token < config.vocab_size] or [0]
    if positions := getattr(config, "max_position_embeddings", None):
        ids = ids[-(positions - virtual_tokens(model)) :]
    return CheckedText(ids, min(sample.compared, len(ids)))
