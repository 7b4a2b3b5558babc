"""Loading a tokenizer with a run's template and tokens, and what can be learned by probing it."""

import json
import logging
from pathlib import Path
from typing import Any

import xxhash

from runner.core.errors import Refusal
from runner.core.files import read_json
from runner.core.row import shared_length
from runner.rendering.chat_template import (
    ANSWER,
    CALL,
    NEXT_QUESTION,
    QUESTION,
    REASONED,
    RESULT,
    control_tags,
    find_template,
    rendered,
    template_text,
)
from runner.specs.rendering import TokenizerSpec

log = logging.getLogger(__name__)

STOP_TOKENS = "stop_tokens"  # a key of tokenizer_config.json, so that they go wherever the tokenizer is saved
MARKUP_TOKENS = "markup_tokens"  # another such key


def load_tokenizer(spec: TokenizerSpec) -> Any:
    tokenizer = stored_tokenizer(spec)
    own_template = template_text(tokenizer) if spec.chat_template is not None else ""
    for role in ("eos_token", "pad_token"):
        if (token := getattr(spec, role)) is not None:
            _add(tokenizer, token, f"model.{role}", special=True)
            setattr(tokenizer, role, token)
    if tokenizer.eos_token_id is None:
        raise Refusal(
            f"The tokenizer of {spec.model_path} has no end-of-sequence token, so the model could not learn to stop. "
            "Name one with model.eos_token."
        )
    if spec.chat_template is not None:
        _set_template(tokenizer, spec.chat_template, own_template, adds_tokens=spec.adds_template_tokens)
    # A special token is a control token: it is left out of answers, and a message cannot forge it.
    tags = {*spec.stop_tokens, *control_tags(tokenizer)} if spec.new_tokens else set()
    for token in spec.new_tokens:
        _add(tokenizer, token, "model.new_tokens", special=token in tags and token not in spec.markup_tokens)
    if unlisted := [token for token in spec.markup_tokens if token not in spec.new_tokens]:
        raise Refusal(f"model.markup_tokens names {unlisted[0]!r}. List it in model.new_tokens too, or remove it.")
    if spec.markup_tokens:
        tokenizer.init_kwargs[MARKUP_TOKENS] = list(spec.markup_tokens)
    _add_stops(tokenizer, [_one_token(tokenizer, text) for text in spec.stop_tokens])
    return tokenizer


def stored_tokenizer(spec: TokenizerSpec) -> Any:
    """As its files have it, before the run's template and tokens."""
    if (other := spec.separate_path) is None:
        return _from_pretrained(spec.model_path, "model.path", spec.revision, spec.trust_remote_code)
    tokenizer = _from_pretrained(other, "model.tokenizer", None, spec.trust_remote_code)
    # peft does not read the stops that were saved beside an adapter.
    if (file := Path(other).expanduser() / "generation_config.json").is_file():
        stops = [stop for stop in _as_list(read_json(file).get("eos_token_id")) if stop < len(tokenizer)]
        _add_stops(tokenizer, stops)
    return tokenizer


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))


def _from_pretrained(path: str, key: str, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(
            str(Path(path).expanduser()), revision=revision, trust_remote_code=trust_remote_code
        )
    # The tokenizers library raises a bare Exception for a damaged file.
    except Exception as error:
        cause = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        fix = f"Check {key}" + (
            "" if trust_remote_code else "; if it needs code of its own, model.trust_remote_code=true runs that"
        )
        raise Refusal(f"No tokenizer could be loaded from {path}: {cause} {fix}.") from None
    # Given only a config.json, transformers builds a tokenizer with no vocabulary.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise Refusal(f"{path} has no tokenizer files. Save the model's tokenizer there, or check {key}.")
    return tokenizer


def _set_template(tokenizer: Any, choice: str, own_template: str, *, adds_tokens: bool) -> None:
    """A tag that `own_template` writes stays as it is, because the model may have learned it in pieces."""
    template = find_template(choice, lambda path: _from_pretrained(path, "model.chat_template"))
    text, vocabulary = template.text, tokenizer.get_added_vocab()
    has_begun_without = "<|im_start|>" in own_template and "<|im_end|>" not in own_template
    if template.is_built_in and "<|im_end|>" not in vocabulary and (has_begun_without or not adds_tokens):
        text = text.replace("'<|im_end|>'", "eos_token")  # a turn must end in one token
    tokenizer.chat_template = text
    try:
        chat = rendered(tokenizer, QUESTION, ANSWER) or tokenizer.apply_chat_template(
            [QUESTION, ANSWER], tokenize=False
        )
    # A template is a program, and can raise anything.
    except Exception as error:
        raise Refusal(f"{template.name} fails on a two-turn chat: {error}. Correct it.") from None
    if not all(turn["content"] in chat for turn in (QUESTION, ANSWER)):
        raise Refusal(f"{template.name} does not print the turns of a chat. Name a chat template.")

    if template.tokens:
        written = template_text(tokenizer)
        tags = {token.content: token.special for token in template.tokens if token.content.strip()}
        tags = {tag: special for tag, special in tags.items() if tag in written}
    else:
        tags = dict.fromkeys(control_tags(tokenizer), True)
    lacking = [tag for tag in tags if tag not in vocabulary and tag not in own_template]
    for tag in lacking if adds_tokens else ():
        _add(tokenizer, tag, "model.chat_template", special=tags[tag])
    if lacking and not adds_tokens and not template.is_built_in:
        log.warning("With model.auto_tokens=false, the template's %s are spelled in pieces.", " ".join(lacking))
    start = "".join(tokenizer.convert_ids_to_tokens(leading_ids(tokenizer)))
    if isinstance(text, str) and not chat.startswith(start):
        tokenizer.chat_template = "{{- " + json.dumps(start, ensure_ascii=False) + " -}}" + text


def _add(tokenizer: Any, token: str, key: str, *, special: bool) -> None:
    from tokenizers import AddedToken

    if not token.strip():
        raise Refusal(f"{key} holds a blank token. Remove it.")
    if token not in tokenizer.get_added_vocab():
        tokenizer.add_tokens([AddedToken(token, special=special, normalized=False)], special_tokens=special)


def _one_token(tokenizer: Any, text: str) -> int:
    ids = tokenizer(text, add_special_tokens=False)["input_ids"]
    if len(ids) != 1 or (ids[0] == tokenizer.unk_token_id and text != tokenizer.unk_token):
        raise Refusal(
            f"model.stop_tokens names {text!r}, which is not one token of the vocabulary. "
            "Correct it, or list it in model.new_tokens too."
        )
    return ids[0]


def _add_stops(tokenizer: Any, ids: list[int]) -> None:
    if ids:
        tokens = [*tokenizer.init_kwargs.get(STOP_TOKENS, []), *tokenizer.convert_ids_to_tokens(ids)]
        tokenizer.init_kwargs[STOP_TOKENS] = list(dict.fromkeys(tokens))


def leading_ids(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before plain text: its BOS, or nothing."""
    full, bare = (tokenizer("a", add_special_tokens=added)["input_ids"] for added in (True, False))
    start = next((i for i in range(len(full)) if full[i : i + len(bare)] == bare), 0)
    return list(dict.fromkeys(full[:start]))


def control_ids(tokenizer: Any, text: str | None = None) -> list[int]:
    """The added tokens that are not white space: those in `text` in its order, or else all."""
    added = {token for content, token in tokenizer.get_added_vocab().items() if content.strip()}
    added = (added | set(tokenizer.all_special_ids)) - ({tokenizer.unk_token_id} - {tokenizer.eos_token_id})
    if text is None:
        return sorted(added)
    return [token for token in tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"] if token in added]


def turn_end_ids(tokenizer: Any) -> list[int]:
    """The first control token after an assistant's words: at the end of a chat, then before another turn."""
    chats = (rendered(tokenizer, QUESTION, ANSWER), rendered(tokenizer, QUESTION, ANSWER, NEXT_QUESTION))
    endings = (chat.partition(ANSWER["content"])[2].partition(NEXT_QUESTION["content"])[0] for chat in chats)
    return [token for ending in endings for token in control_ids(tokenizer, ending)[:1]]


def _answer_end_ids(tokenizer: Any) -> list[int]:
    """`turn_end_ids`, less any token that also closes the assistant's reasoning, after which it has to go on."""
    between, _, after = rendered(tokenizer, QUESTION, REASONED).partition("Thought7")[2].partition(ANSWER["content"])
    inside, ends = control_ids(tokenizer, between), turn_end_ids(tokenizer)
    later = control_ids(tokenizer, after)[-1:]
    return [end for end in ends if end not in inside] or later or ends[:1]


def call_end_ids(tokenizer: Any) -> list[int]:
    """The token with which the assistant hands over to a tool, if the template shows tool calls."""
    called = rendered(tokenizer, QUESTION, CALL)
    if "Value7" not in called:
        return []
    if control_ids(tokenizer, rendered(tokenizer, QUESTION, ANSWER).partition(ANSWER["content"])[2]):
        closing = control_ids(tokenizer, called.rpartition("Value7")[2])
        return [token for token in closing if token in _answer_end_ids(tokenizer)][:1] or closing[-1:]
    # This template closes a turn only by opening the next.
    answered = rendered(tokenizer, QUESTION, CALL, RESULT).partition(RESULT["content"])[0]
    return control_ids(tokenizer, answered[shared_length(called, answered) :])[:1]


def stop_token_ids(tokenizer: Any, generation_config: Any = None) -> list[int]:
    """Where an answer ends: at EOS, where the template ends an assistant's turn, and at the run's and model's stops."""
    named = tokenizer.convert_tokens_to_ids(tokenizer.init_kwargs.get(STOP_TOKENS, []))
    own = _as_list(getattr(generation_config, "eos_token_id", None))
    of_template = [*_answer_end_ids(tokenizer), *call_end_ids(tokenizer)]
    return list(dict.fromkeys([tokenizer.eos_token_id, *of_template, *named, *own]))


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else ids


def tokenizer_identity(tokenizer: Any) -> str:
    start = leading_ids(tokenizer)  # First, as a call resets the padding and truncation that the backend saves.
    backend = getattr(tokenizer, "backend_tokenizer", None)
    vocabulary = backend.to_str() if backend else repr(sorted(tokenizer.get_vocab().items()))
    settings = [start, tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.split_special_tokens]
    if markup := tokenizer.init_kwargs.get(MARKUP_TOKENS):
        settings.append(markup)
    return xxhash.xxh3_128_hexdigest((vocabulary + json.dumps(settings, sort_keys=True, default=str)).encode())
