"""Translates Axolotl's templates and prompt formats into values of `model.chat_template`."""

import re

from runner.config.sections.data import SourceConfig
from runner.migrate.templates import is_named_after, jinja_expression, jinja_string, system_statement
from runner.migrate.translation import KeyReader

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
MESSAGE = "message.content"  # in a template, the text of the current turn
FALLBACK = "tokenizer_default_fallback_"
_MAYBE_TOKEN = re.compile(r"<\S+>|\[/?[A-Z_]+\]")  # as in <|im_start|> or [INST]
AS_TEMPLATE = "Write the format as a chat template, and name it in model.chat_template."


def translate_template_name(name: str, keys: KeyReader, key: str) -> str | None:
    """Return our equivalent of Axolotl's chat template `name`, or None to use the model's own.

    A template without an equivalent is noted, or recorded as lost, under `key`.
    """
    if name in TEMPLATES:
        return TEMPLATES[name]
    if name.startswith(FALLBACK):
        fallback = TEMPLATES.get(name.removeprefix(FALLBACK), "FILE.jinja")
        keys.note(key, f"The model's own template is used. If it has none, set model.chat_template={fallback}.")
    elif is_named_after(name, keys.translation.config.model.path):
        keys.note(key, f"The model's own template is used, of which Axolotl's {name} is a copy.")
    elif name != "tokenizer_default":
        keys.record_lost(key, "Set model.chat_template to a model that has this template, or to its .jinja file.")
    return None


def translate_instruction_format(keys: KeyReader, source: SourceConfig) -> str | None:
    """Set the source's columns for an SFT type with `format` and `no_input_format`, and return its template.

    Return None if the format cannot be written as one.
    """
    source.columns = {
        "question": keys.take("field_instruction", "instruction", str),
        "completion": keys.take("field_output", "output", str),
    }
    for role in ("input", "system"):
        if column := keys.take(f"field_{role}", None, str):
            source.columns[role] = column
    source.columns |= {"history": None, "label": None}

    input_format = keys.take("format", "{instruction} {input} ", str)
    no_input_format = keys.take("no_input_format", "{instruction} ", str)
    system_format = keys.take("system_format", "{system}", str)
    default_system = keys.take("system_prompt", "", str)
    # The two columns arrive as one turn, so the format's text between them becomes their separator.
    parts = re.fullmatch(r"(.*)\{instruction\}([^{}]*)\{input\}(.*)", input_format, re.DOTALL)
    if parts:
        source.input_separator = parts[2]
        input_format = f"{parts[1]}{{instruction}}{parts[3]}"
    elif "{input}" not in input_format:
        source.columns["input"] = None
        input_format = no_input_format

    with_input = jinja_expression(input_format, {"instruction": MESSAGE})
    without_input = jinja_expression(no_input_format, {"instruction": MESSAGE})
    opening = jinja_expression(system_format, {"system": "system"})
    # The template can tell a turn with an input only by the separator in it.
    is_ambiguous = with_input != without_input and not source.input_separator.strip()
    if with_input is None or without_input is None or opening is None or is_ambiguous:
        keys.record_lost("format", AS_TEMPLATE)
        return None

    user = with_input
    if with_input != without_input:
        user = f"({with_input}) if {jinja_string(source.input_separator)} in {MESSAGE} else ({without_input})"
    # A control token in a turn is kept as text, so a system prompt that may hold one stays in the template.
    if default_system.strip() and not _MAYBE_TOKEN.search(default_system):
        source.system = default_system
        default_system = ""
    return _chat_template(default_system, f"({opening}) if system else ''", user, f"{MESSAGE} + eos_token")


def translate_preference_format(keys: KeyReader, source: SourceConfig) -> str | None:
    """Set the source's columns for a DPO or KTO type with `prompt_format`, and return its template.

    Return None if its strings are joined as they are, or if the format cannot be written as a template.
    """
    if keys.translation.config.rl_method.row_kind == "pairs":
        answer_roles = ["chosen", "rejected"]
        roles = ["prompt", "chosen", "rejected"]
    else:
        answer_roles = ["completion"]
        roles = ["prompt", "completion", "label"]
    source.columns = {role: keys.take(f"field_{role}", role, str) for role in roles}
    system_column = keys.take("field_system", "system", str)

    expressions = {}
    for role in ("prompt", *answer_roles):
        fields = {role: MESSAGE, str(source.columns[role]): MESSAGE}
        if role == "prompt":
            fields |= {"system": "system", system_column: "system"}
        expressions[role] = jinja_expression(keys.take(f"{role}_format", f"{{{role}}}", str), fields)
    source.columns["system"] = None
    if "system" in str(expressions["prompt"]).split(" + "):
        source.columns["system"] = system_column
    source.as_chat = set(expressions.values()) != {MESSAGE}

    if None in expressions.values() or len({expressions[role] for role in answer_roles}) > 1:
        keys.record_lost("prompt_format", AS_TEMPLATE)
        return None
    if not source.as_chat:
        return None
    answer = str(expressions[answer_roles[0]])
    if answer.endswith(MESSAGE):
        answer += " + eos_token"
    return _chat_template("", "''", str(expressions["prompt"]), answer)


def _chat_template(default_system: str, opening: str, user: str, assistant: str) -> str:
    """Build a Jinja chat template from expressions for its opening, a user's turn and an assistant's turn."""
    return (
        f"{system_statement(default_system)}"
        f"{{{{ {opening} }}}}{{% for message in messages %}}{{% if message.role == 'user' %}}{{{{ {user} }}}}"
        f"{{% elif message.role == 'assistant' %}}{{{{ {assistant} }}}}{{% endif %}}{{% endfor %}}"
    )


def with_default_system(template: str, system: str) -> str:
    """Return a template that was built from a format, now writing `system` for a chat without a system turn."""
    return template.replace(system_statement(""), system_statement(system), 1)
