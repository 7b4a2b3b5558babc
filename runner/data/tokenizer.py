"""Loading a tokenizer with its chat template, and what can be learned by probing them."""

import json
import re
from pathlib import Path
from typing import Any

import xxhash

from runner.config.schema import ModelConfig
from runner.errors import Refusal, did_you_mean

TEMPLATES = Path(__file__).with_name("templates")
_PROBE = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Probe7"}]


def load_tokenizer(model: ModelConfig) -> Any:
    tokenizer = _from_pretrained(model.path, "model.path", model.revision, model.trust_remote_code)
    if tokenizer.eos_token_id is None:
        raise Refusal(
            f"The tokenizer of {model.path} has no end-of-sequence token, so the model could not learn to stop. "
            "Set eos_token in its tokenizer_config.json."
        )
    if model.chat_template is not None:
        _set_template(tokenizer, model.chat_template)
    return tokenizer


def _from_pretrained(path: str, key: str, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(
            str(Path(path).expanduser()), revision=revision, trust_remote_code=trust_remote_code
        )
    # The tokenizers library raises a bare Exception for a damaged file.
    except Exception as error:
        cause = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        fix = "model.trust_remote_code=true runs it" if "trust_remote_code" in str(error) else f"Check {key}"
        raise Refusal(f"No tokenizer could be loaded from {path}: {cause} {fix}.") from None
    # Given only a config.json, transformers builds a tokenizer with no vocabulary.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise Refusal(f"{path} has no tokenizer files. Save the model's tokenizer there, or check {key}.")
    return tokenizer


def _set_template(tokenizer: Any, choice: str) -> None:
    built_in = {file.stem: file for file in TEMPLATES.glob("*.jinja")}
    file = Path(choice).expanduser()
    if choice in built_in:
        template = built_in[choice].read_text(encoding="utf-8")
        if "<|im_end|>" not in tokenizer.get_added_vocab():
            # A turn must end in one token, and a new token would have no trained embedding.
            template = template.replace("'<|im_end|>'", "eos_token")
    elif file.is_file():
        try:
            template = file.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise Refusal(f"model.chat_template={choice} cannot be read: {error}. Save it as UTF-8.") from None
    elif file.is_dir() or (re.fullmatch(r"[\w.-]+/[\w.-]+", choice) and file.suffix != ".jinja"):
        if not (template := _from_pretrained(choice, "model.chat_template").chat_template):
            raise Refusal(f"{choice} has no chat template. Name its instruct model, or model.chat_template=chatml.")
    else:
        raise Refusal(
            f"model.chat_template={choice} is not a built-in template ({', '.join(sorted(built_in))}), "
            f"a .jinja file that exists, or a model.{did_you_mean(choice, built_in)}"
        )
    tokenizer.chat_template = template
    try:
        rendered = tokenizer.apply_chat_template(_PROBE, tokenize=False)
    # A template is a program, and can raise anything.
    except Exception as error:
        raise Refusal(f"model.chat_template={choice} fails on a two-turn chat: {error}. Correct it.") from None
    if not all(turn["content"] in rendered for turn in _PROBE):
        raise Refusal(f"model.chat_template={choice} does not print the turns of a chat. Name a chat template.")
    start = "".join(tokenizer.convert_ids_to_tokens(leading_ids(tokenizer)))
    if isinstance(template, str) and not rendered.startswith(start):
        tokenizer.chat_template = "{{- " + json.dumps(start, ensure_ascii=False) + " -}}" + template


def leading_ids(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before plain text: its BOS, or nothing."""
    full, bare = (tokenizer("a", add_special_tokens=added)["input_ids"] for added in (True, False))
    start = next((i for i in range(len(full)) if full[i : i + len(bare)] == bare), 0)
    return list(dict.fromkeys(full[:start]))


def turn_end_ids(tokenizer: Any) -> list[int]:
    """The first control token after an assistant's words: at the end of a chat, then before another turn."""
    found: list[int] = []
    control = set(tokenizer.get_added_vocab().values()) | set(tokenizer.all_special_ids)
    control -= {tokenizer.unk_token_id} - {tokenizer.eos_token_id}
    for chat in (_PROBE, [*_PROBE, {"role": "user", "content": "Next7"}]) if tokenizer.chat_template else ():
        try:
            rendered = tokenizer.apply_chat_template(chat, tokenize=False)
        # Rendering the data reports a template that fails, with the row.
        except Exception:
            continue
        after = rendered.partition(_PROBE[1]["content"])[2].partition("Next7")[0]
        ids = tokenizer(after, add_special_tokens=False)["input_ids"]
        found += [token for token in ids if token in control and tokenizer.decode([token]).strip()][:1]
    return found


def stop_token_ids(tokenizer: Any) -> list[int]:
    """EOS, and the token that ends an assistant's answer under the chat template."""
    return list(dict.fromkeys([tokenizer.eos_token_id, *turn_end_ids(tokenizer)[:1]]))


def tokenizer_identity(tokenizer: Any) -> str:
    start = leading_ids(tokenizer)  # First, as a call resets the padding and truncation that the backend saves.
    backend = getattr(tokenizer, "backend_tokenizer", None)
    vocabulary = backend.to_str() if backend else repr(sorted(tokenizer.get_vocab().items()))
    settings = [start, tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.split_special_tokens]
    return xxhash.xxh3_128_hexdigest((vocabulary + json.dumps(settings, sort_keys=True, default=str)).encode())
