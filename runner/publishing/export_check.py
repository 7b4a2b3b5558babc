"""Loads an export with plain transformers, and compares its outputs with the trained model's.

The yardstick is the model that training started from: an export preserves the training if it is much nearer to the
trained model than the start is. All three compute in fp32, so that only their weights differ. They are loaded one
after another on the CPU, and only their logits on a few rows are kept.

An 8-bit base model does not round its inputs here. If a model in fp32 would take more than half of the memory, it is
converted one block at a time.
"""

import gc
import logging
import math
import tempfile
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runner.core.errors import Refusal, RowError, counted
from runner.core.machine import GIB, detect_machine
from runner.core.row import shared_length
from runner.inference.prompting import Prompter
from runner.models.adapters.attaching import virtual_tokens
from runner.models.base.loading import CPU, plain_model
from runner.models.base.precision import compute_in_fp32, restore_full_modules, restore_wide_tensors, stored_dtype
from runner.models.base.quantization import disable_eval_shortcuts
from runner.models.base.spec import BaseModelSpec
from runner.models.shape import UnknownShape, read_shape
from runner.models.vision.encoder import ImageEncoder
from runner.publishing.card.loading import LoadingCode
from runner.publishing.export_images import pixel_inputs
from runner.publishing.pictures import PICTURE_ANSWER, draw_picture, is_for_images, picture_question
from runner.rendering.messages import Message, TextOrMessages, chat_images

log = logging.getLogger(__name__)

# An export preserves the training if its distance from the trained model is at most this share of the start's.
# Both measures are quadratic, so that is a tenth of the change in the logits.
KEPT_SHARE = 0.01
ROUNDING_NOISE = 1e-9  # what another order of the same fp32 operations can give
BROKEN_DISTANCE = 1e-4  # more than any rounding explains in an export that should be exact

SMALL_GIB = 0.1  # below this, collecting garbage takes longer than loading a model
MAX_TEXTS = 12  # of the run's rows
MIN_TEXTS = 4  # with fewer, the built-in texts are added
OPENING_TOKENS = 16  # kept from a prompt's start
PROMPT_TOKENS = 112  # kept from its end
ANSWER_TOKENS = 48
MIN_COMPARED = 16  # positions, also where the answer is shorter
MAX_IMAGE_TEXTS = 2  # one image can cost as much as all the other texts
MAX_IMAGE_TEXT_TOKENS = 4096  # of a prompt with images, which is not cut
BUILT_IN = (
    ("What is 17 + 25?", "It is 42, because 17 + 20 is 37, and 5 more make 42."),
    ("Why is the sky blue?", "Air scatters short wavelengths more than long ones, so blue light comes from all sides."),
    ("Write a function that doubles a number.", "Here it is in Python:\n\ndef double(x):\n    return 2 * x"),
    (
        "I missed my train. What can I do?",
        "I am sorry to hear that. Ask whether your ticket is valid for the next one.",
    ),
)

PromptAndAnswer = tuple[TextOrMessages, TextOrMessages | None]


@dataclass(frozen=True)
class CheckedText:
    """The token ids of one text on which the models are compared."""

    ids: list[int]
    compared: int  # how many of its last positions are compared
    inputs: dict[str, Any] | None = None  # for a text with images: the model's arguments, with the pixels


@dataclass(frozen=True)
class ExportDistance:
    """How far an export and the start are from the trained model."""

    measure: str
    distance: float
    start_distance: float | None  # None if the start is not known
    compared_on: str

    @property
    def preserves_training(self) -> bool:
        """True if the export is much nearer to the trained model than the start is, or equal to it."""
        return self.distance <= max(KEPT_SHARE * (self.start_distance or 0), ROUNDING_NOISE)

    @property
    def is_broken(self) -> bool:
        """True if the export does not preserve the training, and differs by more than rounding explains."""
        return not self.preserves_training and self.distance > BROKEN_DISTANCE

    def __str__(self) -> str:
        """Describe the distances, to follow a subject such as "the adapter"."""
        text = f"is at a {self.measure} of {self.distance:.2g} from the trained model"
        if self.start_distance is not None:
            text += f", where the start is at {self.start_distance:.2g}"
        return f"{text} (on {self.compared_on})"


class ExportCheck:
    """Holds the trained model's logits on a few rows and the start's distance from them, to compare exports with."""

    def __init__(self, prompter: Prompter) -> None:
        """Load the trained model and then its start on the CPU, run each on the texts, and free it."""
        trained = prompter.trained
        self._scalar_head = trained.saved.scalar_head
        self._base = trained.files()
        self._size_gib = _fp32_size_gib(self._base, trained.trust_remote_code, self._scalar_head)
        self._fits_in_fp32 = self._size_gib <= detect_machine().memory_gib / 2  # or it is widened a block at a time
        if trained.policy.quantization.is_quantized:  # the rounding depends on the dtype that it starts from
            self._dtype = trained.policy.compute_dtype
        elif self._fits_in_fp32:
            self._dtype = "fp32"
        else:
            self._dtype = stored_dtype(self._base.path, self._base.revision)
        log.info("Running the trained model and its start on a few rows, to check the export against them.")

        model = trained.load(CPU, self._dtype)
        texts, self._texts_description = _choose_texts(prompter)
        self._texts = [_truncate_to_model(text, model) for text in texts]
        if is_for_images(trained.saved.run, prompter.renderer):
            with_images, description = _choose_image_texts(prompter, model)
            self._texts += with_images
            self._texts_description += f", and {description}"
        self._trained_logits = self._compute_logits(model)
        del model
        self._free_memory()

        self.start_distance: float | None = None
        if trained.knows_start:
            try:
                self.start_distance = self._distance(self._compute_logits(trained.load_start(CPU, self._dtype)))
            except Refusal as error:
                log.warning("The start cannot be loaded, so only an exact export counts as right. %s", error)
        self._free_memory()

    def compare(self, folder: Path, loading: LoadingCode, dtype: str | None) -> ExportDistance:
        """Load `folder` by running its card's `loading` code, and return its distance from the trained model.

        `dtype` is that of its weights, or None for an adapter.
        """
        self._free_memory()
        is_widened = self._fits_in_fp32 and self._dtype == "fp32"
        loaded_in = self._dtype
        if dtype is not None and not is_widened:
            loaded_in = dtype
        namespace: dict[str, Any] = {"__name__": __name__}
        exec(loading.code(str(folder), loaded_in, device="cpu"), namespace)
        model = namespace.pop("model").eval()
        namespace.clear()
        disable_eval_shortcuts(model)

        if dtype:
            files = BaseModelSpec(path=str(folder))
        else:
            files = replace(self._base, adapter=folder)
        distance = self._distance(self._compute_logits(model, files))
        del model
        self._free_memory()
        measure = "mean squared difference in scores" if self._scalar_head else "KL"
        return ExportDistance(measure, distance, self.start_distance, self._texts_description)

    def _free_memory(self) -> None:
        """Collect garbage unless the model is small, so that one model is freed before the next is loaded.

        Hooks and wrappers keep a model in reference cycles.
        """
        if self._size_gib > SMALL_GIB:
            gc.collect()

    @torch.no_grad()
    def _compute_logits(self, model: Any, files: BaseModelSpec | None = None) -> list[Tensor]:
        """Restore the model's exact weights, switch it in place to fp32, and return its logits on each text.

        `files` are those of an export, which plain transformers has loaded.
        """
        is_ours = files is None
        files = files or plain_model(model).base_spec
        restore_wide_tensors(model, files)
        if files.adapter:
            restore_full_modules(model, files.adapter)
        compute_in_fp32(model)
        # The trained model and its start see through the tower that training used. An export has its own.
        encoder = ImageEncoder(model, CPU) if is_ours else None
        per_text = []
        for text in self._texts:
            if text.inputs is None:
                logits = model(input_ids=torch.tensor([text.ids]), use_cache=False).logits[0]
            else:
                only_last = {} if self._scalar_head else {"logits_to_keep": text.compared}
                with encoder.real_towers() if encoder else nullcontext():
                    logits = model(**text.inputs, **only_last, use_cache=False).logits[0]
            if not self._scalar_head:
                logits = logits[-text.compared :]  # [compared, vocabulary]
            per_text.append(logits.float().clone())
        return per_text

    def _distance(self, others: list[Tensor]) -> float:
        """Return the mean per-token KL between the trained model's logits and `others`, or inf if it is NaN.

        For a reward model it is the mean squared difference of the scores.
        """
        distances = []
        for trained_logits, other_logits in zip(self._trained_logits, others, strict=True):
            if self._scalar_head:
                distances.append((trained_logits - other_logits).double().square())
                continue
            shared = min(trained_logits.shape[1], other_logits.shape[1])  # a start may lack the adapter's new tokens
            logps = trained_logits[:, :shared].double().log_softmax(1)
            other_logps = other_logits[:, :shared].double().log_softmax(1)
            distances.append(torch.where(logps.isneginf(), 0, logps.exp() * (logps - other_logps)).sum(1))
        mean = float(torch.cat(distances).mean())
        if math.isnan(mean):
            return math.inf
        return max(mean, 0.0)


def _fp32_size_gib(base: BaseModelSpec, trust_remote_code: bool, scalar_head: bool) -> float:
    """Return the size of the model's weights in fp32, in GiB, or inf if it cannot be measured."""
    try:
        return 4 * read_shape(base, trust_remote_code).base_parameters(scalar_head) / GIB
    except UnknownShape:
        return math.inf


def _choose_texts(prompter: Prompter) -> tuple[list[CheckedText], str]:
    """Return the tokenized texts to compare on, and a description of them for the report.

    They are the run's first rows if its data is local, with built-in texts added if those are too few.
    """
    pairs: list[PromptAndAnswer] = []
    with suppress(Refusal):
        for example in islice(prompter.local_examples(), MAX_TEXTS):
            if example.images:
                continue
            if example.answers:
                pairs += [(example.prompt, answer) for answer in example.answers]
            else:
                pairs.append((example.prompt, None))
    texts = _tokenize(prompter, pairs[:MAX_TEXTS])
    if len(texts) >= MIN_TEXTS:
        return texts, f"{counted(len(texts), 'text')} of the run"

    built_in = []
    if prompter.is_chat:
        chats: list[PromptAndAnswer] = [
            ([Message("user", question)], [Message("assistant", answer)]) for question, answer in BUILT_IN
        ]
        built_in = _tokenize(prompter, chats)
    if not built_in:
        built_in = _tokenize(prompter, [(question, f" {answer}") for question, answer in BUILT_IN])

    description = counted(len(built_in), "built-in text")
    if texts:
        description = f"{counted(len(texts), 'text')} of the run and {description}"
    return texts + built_in, description


def _choose_image_texts(prompter: Prompter, model: Any) -> tuple[list[CheckedText], str]:
    """Return a few texts with images and their inputs for the trained `model`, and a description for the report.

    They are from the run's first rows if its data is local, and otherwise there is one with a built-in picture.
    """
    texts: list[CheckedText] = []
    with suppress(Refusal):
        for example in islice(prompter.local_examples(), MAX_TEXTS):
            if chat_images(example.prompt) and len(texts) < MAX_IMAGE_TEXTS:
                with suppress(RowError):
                    texts += _tokenize_with_images(prompter, model, example.prompt, next(iter(example.answers), None))
    if texts:
        return texts, f"{len(texts)} of the run's rows with images"

    with tempfile.TemporaryDirectory() as folder:
        picture = draw_picture(Path(folder))
        answer = [Message("assistant", PICTURE_ANSWER)]
        return _tokenize_with_images(prompter, model, [picture_question(picture)], answer), "a built-in picture"


def _tokenize_with_images(
    prompter: Prompter, model: Any, prompt: TextOrMessages, answer: TextOrMessages | None
) -> list[CheckedText]:
    """Return the whole prompt with the start of its answer as the only text, or none if it is too long."""
    ids = prompter.renderer.render_prompt(prompt).ids
    answer_ids: list[int] = []
    if answer is not None and not chat_images(answer):
        answered = prompter.renderer.answered_ids(prompt, answer)
        answer_start = shared_length(ids, answered)
        answer_ids = answered[answer_start:][:ANSWER_TOKENS]
        ids = answered[:answer_start] + answer_ids
    if len(ids) > MAX_IMAGE_TEXT_TOKENS:
        return []
    return [CheckedText(ids, len(answer_ids) + 1, pixel_inputs(model, ids))]


def _tokenize(prompter: Prompter, pairs: list[PromptAndAnswer]) -> list[CheckedText]:
    """Tokenize prompts with their answers, and cut the middle out of a long prompt and the end off a long answer."""
    texts = []
    for prompt, answer in pairs:
        try:
            prompt_ids = prompter.renderer.render_prompt(prompt).ids
            ids = prompt_ids
            if answer is not None:
                ids = prompter.renderer.answered_ids(prompt, answer)
        except RowError:
            continue
        if not ids:
            continue
        answer_start = shared_length(prompt_ids, ids)
        opening = ids[:answer_start][:OPENING_TOKENS]
        prompt_end = ids[OPENING_TOKENS:answer_start][-PROMPT_TOKENS:]
        answer_ids = ids[answer_start:][:ANSWER_TOKENS]
        texts.append(CheckedText(opening + prompt_end + answer_ids, max(len(answer_ids), MIN_COMPARED)))
    return texts


def _truncate_to_model(text: CheckedText, model: Any) -> CheckedText:
    """Return the text cut to the model's context length, without the tokens that are beyond its vocabulary."""
    config = plain_model(model).config.get_text_config()
    ids = [token for token in text.ids if token < config.vocab_size] or [0]
    if positions := getattr(config, "max_position_embeddings", None):
        ids = ids[-(positions - virtual_tokens(model)) :]
    return CheckedText(ids, min(text.compared, len(ids)))
