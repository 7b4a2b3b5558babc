"""Gives a saved model its prompts as training did, and takes its answers."""

import gc
import json
import logging
import math
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.core.console import quiet_libraries
from runner.core.errors import Refusal
from runner.core.files import read_json
from runner.core.prompt import Prompt
from runner.data.layouts.examples import Example
from runner.data.layouts.turns import turns_of
from runner.data.readers.paths import DEMO
from runner.data.records import Tally
from runner.data.sources import Source
from runner.rendering.messages import Message, TextOrDicts, TextOrMessages
from runner.rendering.renderer import Renderer
from runner.rollout.generator import Callbacks, Episode, Generator, Request, Sampling
from runner.runs.folder import trained_on_chats
from runner.runs.opening import UNTRUSTED_PLUGINS, SavedModel, check_without_plugins, open_finished
from runner.specs.from_config import data_spec_of_keys
from runner.specs.frozen import thaw
from runner.specs.rendering import RenderingSpec

if TYPE_CHECKING:
    from runner.models.trained import TrainedModel

log = logging.getLogger(__name__)

# An export has no config.yaml, so this file keeps how its run wrote prompts.
PROMPTS_FILE = "espalier-prompts.json"
PROMPT_KEYS = ("chat_template_kwargs", "fold_system", "input_separator")


@dataclass
class Decoding:
    max_new_tokens: int = 256
    temperature: float = 0.0
    seed: int | None = None  # None: a new one
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1 or not 0 <= self.temperature < math.inf:
            raise Refusal("--max-new-tokens must be at least 1, and --temperature at least 0.")
        if self.seed is not None and not (self.temperature and 0 <= self.seed < 2**32):
            raise Refusal("--seed needs a --temperature above 0, and a value from 0 to 2^32 - 1.")
        if self.top_p != 1 and not (self.temperature and 0 < self.top_p < 1):
            raise Refusal("--top-p needs a --temperature above 0, and a value above 0 and at most 1.")
        self.seed = secrets.randbits(32) if self.seed is None else self.seed


def open_prompter(path: Path, *, trust_code: bool) -> "Prompter":
    """Refuses what is not a language model before anything slow is imported."""
    saved = open_finished(path, trust_code=trust_code)
    if saved.scalar_head:
        raise Refusal(f"{path} is a reward model, which scores text and writes none. Name a run of another method.")
    return Prompter(open_trained(saved, trust_code=trust_code))


def open_trained(saved: SavedModel, *, trust_code: bool) -> "TrainedModel":
    """Return the model, ready to load. One that needs plugins which are not trusted is refused before torch loads."""
    if saved.resolved.plugins and not trust_code:
        check_without_plugins(saved)
        log.warning("%s", UNTRUSTED_PLUGINS)
    quiet_libraries()
    from runner.models.trained import TrainedModel

    return TrainedModel.from_saved(saved, trust_code=trust_code)


class Prompter:
    """Renders prompts for a saved model and takes its answers. The weights load when the first is asked for."""

    def __init__(self, trained: "TrainedModel") -> None:
        self.trained = trained
        self.tokenizer = trained.tokenizer
        self._run = trained.saved.run
        file = trained.saved.path / PROMPTS_FILE
        self._kept = read_json(file) if file.is_file() else {}
        if self._run:
            self.data = trained.saved.resolved.data
        else:
            self.data = data_spec_of_keys({key: self._kept[key] for key in PROMPT_KEYS if key in self._kept})
        self.renderer = Renderer(self.tokenizer, self.data.rendering)

    @property
    def prompt_keys(self) -> dict[str, Any]:
        """Return the values that `PROMPT_KEYS` had in training."""
        return {
            "chat_template_kwargs": thaw(self.data.rendering.template_arguments),
            "fold_system": self.data.rendering.fold_system,
            "input_separator": self.data.sources[0].input_separator,
        }

    def render_as(self, rendering: RenderingSpec) -> None:
        """Render prompts in this way from now on, instead of as training did."""
        self.renderer = Renderer(self.tokenizer, rendering)

    def unload(self) -> None:
        """Frees the weights' memory."""
        del self.generator, self.model
        gc.collect()

    def save(self, folder: Path) -> None:
        """Record in an export how its prompts are written."""
        kept = {"chat": self.is_chat, **self.prompt_keys}
        (folder / PROMPTS_FILE).write_text(json.dumps(kept, indent=2) + "\n", encoding="utf-8")

    @cached_property
    def is_chat(self) -> bool:
        """Whether training put prompts in the chat template. A run that has not recorded it is asked for its data."""
        if not self.tokenizer.chat_template or self._run is None:
            return bool(self.tokenizer.chat_template and self._kept.get("chat", True))
        known = trained_on_chats(self.data, self._run)
        if known is not None:
            return known
        try:
            return next((isinstance(example.prompt, list) for example in self.local_examples()), True)
        except Refusal:
            log.warning("The run's data is not here, so prompts are taken as chats. For plain text, add --no-chat.")
            return True

    def local_examples(self) -> Iterator[Example]:
        """Of the run's first source, unless that would take a download."""
        spec = self.data.sources[0]
        if self._run and (spec.path == DEMO or Path(spec.path).is_absolute()):
            source = Source(spec, self.data.row_kind)
            yield from (example for _, example in source.examples(self.renderer.has_template, Tally()))

    def choose_chat(self, chat: bool | None, system: str | None) -> bool:
        chat = (system is not None or self.is_chat) if chat is None else chat
        if system is not None and not chat:
            raise Refusal("--system is a turn of a chat. Remove it, or remove --no-chat.")
        if chat and not self.renderer.has_template:
            raise Refusal("This model has no chat template. Remove --chat and --system.")
        return chat

    def render(
        self,
        prompt: TextOrMessages | TextOrDicts,
        *,
        chat: bool,
        system: str | None = None,
        arguments: dict[str, Any] | None = None,
    ) -> Prompt:
        """Return what the model is given. `system` opens a chat that has no system turn of its own. Raises RowError."""
        if isinstance(prompt, str) and not chat:
            return self.renderer.render_prompt(prompt)
        if not self.renderer.has_template:
            raise Refusal("This model has no chat template, so it cannot read turns. Give each prompt as text.")
        turns = turns_of(prompt, "user", "the prompt")
        opening = [] if system is None or turns[0].role == "system" else [Message("system", system)]
        return self.renderer.render_prompt(opening + turns, arguments)

    @cached_property
    def model(self) -> Any:
        return self.trained.load()

    @cached_property
    def generator(self) -> Generator:
        from runner.rollout.frozen import frozen_generator

        return frozen_generator(self.model)

    @cached_property
    def stop_ids(self) -> list[int]:
        return self.renderer.stop_ids(self.model.generation_config)

    def answer(
        self, prompts: Sequence[Prompt], decoding: Decoding, *, first: int = 0, callbacks: Callbacks | None = None
    ) -> list[Episode]:
        """A sample depends on the seed and on its prompt's number, which counts from `first`."""
        seed = decoding.seed or 0
        requests = [Request(prompt, seed=(seed, number)) for number, prompt in enumerate(prompts, first)]
        sampling = Sampling(self.stop_ids, decoding.max_new_tokens, decoding.temperature, decoding.top_p)
        return [episode for (episode,) in self.generator.generate(requests, sampling, callbacks)]

    def text(self, ids: Sequence[int]) -> str:

        return self.renderer.completion_text(ids, self.stop_ids)
