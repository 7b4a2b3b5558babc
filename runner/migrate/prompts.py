"""Axolotl's templates and prompt formats as values of `model.chat_template`."""

import json
import re
from string import Formatter

from runner.config.sections.data import SourceConfig
from runner.migrate.translation import Keys

ALPACA_SEPARATOR = "\n\n### Input:\n"
# Axolotl's templates are those of these models.
TEMPLATES = {
    "chatml": "chatml",
    "cohere": "trl:cohere",
    "deepseek_v3": "trl:deepseekv3",
    "falcon_h1": "tiiuae/Falcon-H1-1.5B-Instruct",
    "gemma": "trl:gemma",
    "gemma3": "trl:gemma3",
    "gemma4": "trl:gemma4",
    "llama3": "trl:llama3",
    "mistral_v1": "mistralai/Mistral-7B-Instruct-v0.1",
    "mistral_v2v3": "mistralai/Mistral-7B-Instruct-v0.3",
    "mistral_v3_tekken": "mistralai/Mistral-Nemo-Instruct-2407",
    "phi_3": "trl:phi3",
    "phi_35": "trl:phi3_5",
    "phi_4": "trl:phi4",
    "qwen_25": "trl:qwen2_5",
    "qwen2_vl": "trl:qwen2_5_vl",
    "qwen3": "trl:qwen3",
}
FALLBACK = "tokenizer_default_fallback_"
AS_TEMPLATE = "Write the format as a chat template, and name it in model.chat_template."


def named_template(name: str, keys: Keys, key: str) -> str | None:
    """None stands for the model's own."""
    if name in TEMPLATES:
        return TEMPLATES[name]
    if name.startswith(FALLBACK):
        fallback = TEMPLATES.get(name.removeprefix(FALLBACK), "FILE.jinja")
        keys.note(key, f"The model's own template is used. If it has none, set model.chat_template={fallback}.")
    elif _plain(re.sub("_(unified|vision)$", "", name)) in _plain(keys.translation.config.model.path):
        keys.note(key, f"The model's own template is used, of which Axolotl's {name} is a copy.")
    elif name != "tokenizer_default":
        keys.lose(key, "Set model.chat_template to a model that has this template, or to its .jinja file.")
    return None


def custom_instructions(keys: Keys, source: SourceConfig) -> str | None:
    """The template for an SFT type with `format` and `no_input_format`. Sets the source's columns."""
    names = {"question": "instruction", "completion": "output"}
    source.columns = {role: keys.take(f"field_{name}", name, str) for role, name in names.items()}
    source.columns |= {role: name for role in ("input", "system") if (name := keys.take(f"field_{role}", None, str))}
    source.columns |= {"history": None, "label": None}
    with_input = keys.take("format", "{instruction} {input} ", str)
    without = keys.take("no_input_format", "{instruction} ", str)
    system_format, system = keys.take("system_format", "{system}", str), keys.take("system_prompt", "", str)
    # The two columns arrive as one turn, so the format's text between them becomes their separator.
    parts = re.fullmatch(r"(.*)\{instruction\}([^{}]*)\{input\}(.*)", with_input, re.DOTALL)
    if parts:
        source.input_separator, with_input = parts[2], f"{parts[1]}{{instruction}}{parts[3]}"
    elif "{input}" not in with_input:
        source.columns["input"], with_input = None, without
    fields = {"instruction": "message.content"}
    turn, bare = _expression(with_input, fields), _expression(without, fields)
    opening = _expression(system_format, {"system": "system"})
    if None in (turn, bare, opening) or (turn != bare and not source.input_separator.strip()):
        keys.lose("format", AS_TEMPLATE)
        return None
    if turn != bare:
        turn = f"({turn}) if {_text(source.input_separator)} in message.content else ({bare})"
    return _template(system, f"({opening}) if system else ''", str(turn), "message.content + eos_token")


def custom_preferences(keys: Keys, source: SourceConfig) -> str | None:
    """The template for a DPO or KTO type with `prompt_format`, or None if its strings are joined as they are."""
    is_pair = keys.translation.config.rl_method.row_kind == "pairs"
    sides = ("chosen", "rejected") if is_pair else ("completion",)
    roles = ("prompt", *sides, *(() if is_pair else ("label",)))
    source.columns = {role: keys.take(f"field_{role}", role, str) for role in roles}
    system = keys.take("field_system", "system", str)
    expressions = {}
    for role in ("prompt", *sides):
        fields = {role: "message.content", str(source.columns[role]): "message.content"}
        fields |= {"system": "system", system: "system"} if role == "prompt" else {}
        expressions[role] = _expression(keys.take(f"{role}_format", f"{{{role}}}", str), fields)
    source.columns["system"] = system if "system" in str(expressions["prompt"]).split(" + ") else None
    source.as_chat = set(expressions.values()) != {"message.content"}
    if None in expressions.values() or len({expressions[side] for side in sides}) > 1:
        keys.lose("prompt_format", AS_TEMPLATE)
    elif source.as_chat:
        answer = str(expressions[sides[0]])
        ending = " + eos_token" if answer.endswith("message.content") else ""
        return _template("", "''", str(expressions["prompt"]), answer + ending)
    return None


def _template(default_system: str, opening: str, user: str, assistant: str) -> str:
    """The last three are Jinja expressions."""
    return (
        f"{{% set system = messages[0].content if messages[0].role == 'system' else {_text(default_system)} %}}"
        f"{{{{ {opening} }}}}{{% for message in messages %}}{{% if message.role == 'user' %}}{{{{ {user} }}}}"
        f"{{% elif message.role == 'assistant' %}}{{{{ {assistant} }}}}{{% endif %}}{{% endfor %}}"
    )


def _expression(pattern: str, fields: dict[str, str]) -> str | None:
    """A Python format string as a Jinja expression. None if it has a field that is not among `fields`."""
    terms = []
    try:
        for literal, field, _, _ in Formatter().parse(pattern):
            terms += ([_text(literal)] if literal else []) + ([] if field is None else [fields[field]])
    except (KeyError, ValueError):
        return None
    return " + ".join(terms) or "''"


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
