"""Translates LLaMA-Factory's `template` into a value of `model.chat_template`.

LLaMA-Factory does not render chats with the model's own template, but with one of its own, which may differ: its
`llama3` writes no date into the system text, as Llama 3.1's does. So the experiment names a template that writes the
same text, or holds one that is built from the texts around each turn.
"""

from dataclasses import dataclass, replace

from runner.migrate.llamafactory.registry import Dataset
from runner.migrate.templates import is_named_after, jinja_expression, system_statement
from runner.migrate.translation import KeyReader

_HELPFUL = "You are a helpful assistant."
_VICUNA = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)
_ALPACA = (
    "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n"
)


@dataclass(frozen=True)
class Turns:
    """The texts around the turns of a chat. They may hold {text}, {bos} and {eos}."""

    user: str
    header: str = ""  # opens an answer, and is not trained
    answer: str = "{text}{eos}"
    system: str = "{text}"
    start: str = ""
    folds_system: bool = False  # the system text opens the first request


@dataclass(frozen=True)
class Template:
    """What one of LLaMA-Factory's templates is here."""

    ours: str | Turns | None  # a value of `model.chat_template`, or how to build one. None: the model's own
    default_system: str = ""
    document_end: str | None = None  # the token after each document in pretraining. None: the tokenizer's EOS
    has_same_tools: bool = False  # tools, calls and results are written as LLaMA-Factory writes them
    thinks: bool = False  # an answer without a thought gets an empty one


def _framed(opening: str, closing: str, *, start: str = "") -> Turns:
    """Return the texts of a template that frames every turn alike. `opening` holds {role}."""
    system, user, header = (opening.replace("{role}", role) for role in ("system", "user", "assistant"))
    body = "{text}" + closing
    return Turns(user + body, header, body, system + body, start)


_IM_END = "<|im_end|>"
_GEMMA = Turns(
    "<start_of_turn>user\n{text}<end_of_turn>\n",
    "<start_of_turn>model\n",
    "{text}<end_of_turn>\n",
    "{text}\n\n",
    "{bos}",
    folds_system=True,
)
_MINISTRAL = Turns("[INST]{text}[/INST]", system="{text}\n\n", start="{bos}", folds_system=True)
TEMPLATES = {
    "alpaca": Template(Turns("### Instruction:\n{text}\n\n", "### Response:\n", "{text}{eos}\n\n"), _ALPACA),
    "chatml": Template("chatml", document_end=_IM_END),
    "deepseek": Template(Turns("User: {text}\n\n", "Assistant:", system="{text}\n\n", start="{bos}")),
    "deepseek3": Template(Turns("<\uff5cUser\uff5c>{text}", "<\uff5cAssistant\uff5c>", start="{bos}")),
    "default": Template(Turns("Human: {text}{eos}\n", "Assistant:", "{text}{eos}\n", "System: {text}{eos}\n")),
    "empty": Template(Turns("{text}")),
    "gemma": Template(_GEMMA, document_end="<end_of_turn>"),
    "gemma2": Template(_GEMMA),
    "gemma3": Template(_GEMMA, document_end="<end_of_turn>"),
    "granite3": Template(_framed("<|start_of_role|>{role}<|end_of_role|>", "<|end_of_text|>\n")),
    "llama2": Template(Turns("{bos}[INST] {text} [/INST]", system="<<SYS>>\n{text}\n<</SYS>>\n\n", folds_system=True)),
    "llama3": Template(
        _framed("<|start_header_id|>{role}<|end_header_id|>\n\n", "<|eot_id|>", start="{bos}"),
        document_end="<|end_of_text|>",
    ),
    "llama4": Template(
        _framed("<|header_start|>{role}<|header_end|>\n\n", "<|eot|>", start="{bos}"), document_end="<|eot|>"
    ),
    "llava": Template(Turns("USER: {text} ", "ASSISTANT:"), _VICUNA),
    "ministral": Template(_MINISTRAL),
    "mistral": Template(
        Turns("[INST] {text}[/INST]", answer=" {text}{eos}", system="{text}\n\n", start="{bos}", folds_system=True)
    ),
    "mistral_small": Template(
        Turns("[INST]{text}[/INST]", system="[SYSTEM_PROMPT]{text}[/SYSTEM_PROMPT]", start="{bos}")
    ),
    "phi": Template(_framed("<|{role}|>\n", "<|end|>\n"), document_end="<|end|>"),
    "phi4": Template(_framed("<|im_start|>{role}<|im_sep|>", _IM_END), document_end=_IM_END),
    "phi4_mini": Template(_framed("<|{role}|>", "<|end|>"), document_end="<|end|>"),
    "qwen": Template(
        "trl:qwen2_5", f"You are Qwen, created by Alibaba Cloud. {_HELPFUL}", _IM_END, has_same_tools=True
    ),
    "qwen2_vl": Template("chatml", _HELPFUL, _IM_END),
    "qwen3": Template("trl:qwen3", "", _IM_END, has_same_tools=True, thinks=True),
    "qwen3_nothink": Template("trl:qwen3_instruct_2507", "", _IM_END, has_same_tools=True),
    "smollm": Template("chatml"),
    "smollm2": Template("chatml", "You are a helpful AI assistant named SmolLM, trained by Hugging Face."),
    "vicuna": Template(Turns("USER: {text} ", "ASSISTANT:"), _VICUNA),
    "yi": Template("chatml"),
    "zephyr": Template(_framed("<|{role}|>\n", "{eos}"), "You are Zephyr, a helpful assistant."),
}
TEMPLATES |= {
    "qwen3_vl": TEMPLATES["qwen3"],
    "qwen3_vl_nothink": TEMPLATES["qwen3_nothink"],
    "qwen3_5": replace(TEMPLATES["qwen3"], has_same_tools=False),
    "qwen3_5_nothink": replace(TEMPLATES["qwen3_nothink"], has_same_tools=False),
}
TEMPLATES["qwen3_6"] = TEMPLATES["qwen3_5"]


def translate_template(keys: KeyReader, datasets: list[Dataset]) -> None:
    """Set the chat template, the default system text and the handling of thoughts, for the run's data sets."""
    config = keys.translation.config
    name = keys.take("template", None, str)
    template = TEMPLATES.get(name, Template(None))
    if config.rl_method.row_kind == "text":
        _translate_document_end(keys, template)
        return

    system = keys.take("default_system", template.default_system, str)
    has_tools = any(dataset.has("tools") for dataset in datasets)
    if name not in TEMPLATES:
        _note_own_template(keys, name)
    elif any(dataset.has("images") for dataset in datasets):
        keys.note("template", "The model's own template is used, because it knows where an image's tokens go.")
    elif has_tools and not template.has_same_tools:
        keys.record_lost("template", "The model's own template is used, and may write tools and calls differently.")
    elif isinstance(template.ours, Turns):
        config.model.chat_template = _jinja_template(template.ours, system)
        keys.note("template", "model.chat_template writes the same text, and is saved with the trained model.")
        system = ""
    else:
        config.model.chat_template = template.ours
        if name == "qwen" and not system:
            keys.record_lost("default_system", "The template writes Qwen's own text where a chat has none.")
    config.data.system = system or None
    if name == "empty":
        keys.note("template", "Each answer ends in the EOS token, which LLaMA-Factory leaves out.")

    if has_tools and template.has_same_tools:
        keys.record_lost_unless("tool_format", ("qwen",), "The chat template decides how tools are written.")
    elif not has_tools:
        keys.record_not_needed("tool_format", "the data has no tools")
    _translate_thinking(keys, template, datasets)


def _translate_document_end(keys: KeyReader, template: Template) -> None:
    """End each document of a pretraining run in the token that the template makes the EOS."""
    keys.translation.config.model.eos_token = template.document_end
    if template.document_end:
        keys.note("template", f"Each document ends in {template.document_end}, as it does in LLaMA-Factory.")
    else:
        keys.record_not_needed("template", "documents are no chats")
    for key in ("default_system", "enable_thinking", "preserve_thinking", "tool_format"):
        keys.record_not_needed(key, "documents are no chats")


def _note_own_template(keys: KeyReader, name: str | None) -> None:
    """Account for a template that has no equivalent here, in whose place the model's own is used."""
    if name is None:
        keys.note("template", "There is none, so the model's own is used, as in LLaMA-Factory.")
    elif is_named_after(name, keys.translation.config.model.path):
        keys.note("template", f"The model's own is used. LLaMA-Factory's {name} follows it, but may differ in details.")
    else:
        keys.record_lost("template", "The model's own is used. model.chat_template can name a .jinja file instead.")


def _translate_thinking(keys: KeyReader, template: Template, datasets: list[Dataset]) -> None:
    """Translate which answers of a thinking model have a thought, and whether an empty one is trained."""
    config = keys.translation.config
    if template.ours is None:
        advice = "data.chat_template_kwargs passes such a switch to the model's own template."
        keys.record_lost_unless("enable_thinking", (True,), advice)
        return
    if not template.thinks:
        for key in ("enable_thinking", "preserve_thinking"):
            keys.record_not_needed(key, "the template has no thoughts")
        return

    # With null, an answer keeps its thought, but an empty one is not trained.
    is_enabled = keys.take("enable_thinking", None, bool)
    if "enable_thinking" in keys.values and not is_enabled:
        config.data.mask_answer_prefix = True
    if is_enabled is False:
        for dataset in datasets:
            dataset.source.dataset_info["enable_thinking"] = False
        config.data.chat_template_kwargs = {"enable_thinking": False}

    # In SFT every answer has a thought, where Qwen3's own template drops all but the last.
    keeps_all = config.rl_method.name == "sft" and not keys.values.get("mask_history")
    if keys.take("preserve_thinking", False, bool) and not keeps_all:
        keys.record_lost("preserve_thinking", "The thoughts of a prompt's earlier answers are dropped.")
    if keeps_all and config.model.chat_template == "trl:qwen3":
        config.model.chat_template = "trl:qwen3_training"


def _jinja_template(turns: Turns, default_system: str) -> str:
    """Return a chat template that writes these texts around the turns, and `default_system` in a chat without one."""
    opening = f"{{% if system %}}{{{{ {_expression(turns.system, 'system')} }}}}{{% endif %}}"
    request = "message.content"
    if turns.folds_system:
        opening = ""
        request = f"({_expression(turns.system, 'system')} if system and loop.first else '') + message.content"
    return (
        f"{system_statement(default_system)}{{{{ {_expression(turns.start, '')} }}}}{opening}"
        "{% for message in messages if message.role != 'system' %}"
        f"{{% if message.role == 'assistant' %}}{{{{ {_expression(turns.header + turns.answer, 'message.content')} }}}}"
        f"{{% else %}}{{{{ {_expression(turns.user, request)} }}}}{{% endif %}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ {_expression(turns.header, '')} }}}}{{% endif %}}"
    )


def _expression(pattern: str, text: str) -> str:
    """Return one of the texts of `Turns` as a Jinja expression, in which `text` stands for {text}."""
    expression = jinja_expression(pattern, {"text": text, "bos": "(bos_token or '')", "eos": "eos_token"})
    assert expression is not None
    return expression
