"""The example in a model card: it loads the model, and prompts it as training did."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from runner.config.credentials import without_secrets
from runner.config.schema import RunConfig
from runner.config.sections.data import DataConfig
from runner.core.errors import RowError
from runner.core.row import shared_length
from runner.models.base.loading import plain_model
from runner.models.start import as_trained
from runner.publishing.card.loading import LoadingCode, describe_loading
from runner.rendering.messages import TextOrDicts
from runner.rendering.renderer import Renderer
from runner.runs.folder import RunFolder
from runner.specs.from_config import policy_spec, rendering_spec

QUESTION, ANSWER = {"role": "user", "content": "Hello!"}, {"role": "assistant", "content": "Hi."}
TEXT = "Once upon a time"
LONGEST_ENDING = 4  # tokens, such as a terminator or the header of a next turn


def final_code(model: Any, folder: Path, tokenizer: Any, config: RunConfig, *, is_chat: bool) -> str:
    """Return the example for a run's final/, which `model` has just been saved to."""
    loading = describe_loading(model, folder, policy_spec(config))
    start = plain_model(model).base_spec
    if loading.is_adapter and not Path(start.path).is_dir():  # the run knows the commit of a base from the hub
        loading.options["revision"] = repr(as_trained(start, RunFolder(Path(str(config.output_dir)))).revision)
    dtype = config.hardware.compute_dtype if loading.is_adapter else "fp32"
    return example_code(loading, tokenizer, config, name=".", dtype=dtype, is_chat=is_chat)


def example_code(
    loading: LoadingCode, tokenizer: Any, config: RunConfig, *, name: str, dtype: str, is_chat: bool
) -> str:
    """Return a program that prints the model's answer to a prompt, or a reward model's score of one."""
    scores = config.rl_method.scalar_head
    lines = _prompt_lines(tokenizer, config.data, is_chat=is_chat, scores=scores)
    lines.append("inputs = tokenizer.pad({'input_ids': [ids]}, padding=False, return_tensors='pt').to(model.device)")
    if scores:
        lines.append("print(model(**inputs).logits.item())")
    else:
        stops = ""
        if loading.is_adapter:
            loading.imports["transformers"].add("GenerationConfig")
            lines.append("stops = GenerationConfig.from_pretrained(name).eos_token_id  # peft does not read them")
            stops = ", eos_token_id=stops"
        lines.append(f"output = model.generate(**inputs, max_new_tokens=128{stops})")
        lines.append("print(tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True))")
    return "\n".join([loading.code(name, dtype), *lines]) + "\n"


def _prompt_lines(tokenizer: Any, data: DataConfig, *, is_chat: bool, scores: bool) -> list[str]:
    """Return the lines that set `ids`, with the tokenizer's own calls wherever those give training's ids."""
    data = replace(data, chat_template_kwargs=without_secrets(data.chat_template_kwargs))
    turns = [QUESTION, ANSWER] if scores else [QUESTION]
    arguments = {"add_generation_prompt": not scores, **data.chat_template_kwargs}
    if is_chat:
        # A key that is not a name cannot be written as a keyword, and no template could read it.
        keywords = ", ".join(f"{key}={value!r}" for key, value in arguments.items() if str(key).isidentifier())
        lines = [f"chat = {turns!r}", f"ids = tokenizer.apply_chat_template(chat, {keywords})['input_ids']"]
    else:
        lines = [f"ids = tokenizer({TEXT!r})['input_ids']"]

    renderer = Renderer(tokenizer, rendering_spec(data))
    prompt: TextOrDicts = [QUESTION] if is_chat else TEXT
    try:
        trained = (
            renderer.answered_ids(prompt, [ANSWER] if is_chat else "") if scores else renderer.render_prompt(prompt).ids
        )
    except RowError:  # the template wants more than this example has, such as a system turn
        return lines
    plain: list[int] = []
    with suppress(Exception):  # a template is a program, and can raise anything
        plain = (tokenizer.apply_chat_template(turns, **arguments) if is_chat else tokenizer(TEXT))["input_ids"]
    if plain == trained:
        return lines

    # A reward model's score is that of the last token, so the ending matters most.
    shared = shared_length(plain, trained)
    removed, added = len(plain) - shared, trained[shared:]
    if shared and max(removed, len(added)) <= LONGEST_ENDING:
        kept = f"ids[:-{removed}]" if removed else "ids"
        return [*lines, f"ids = {kept}{f' + {added!r}' if added else ''}  # as training ended a text"]
    text = tokenizer.decode(trained)
    return [f"text = {text!r}  # as training wrote it", "ids = tokenizer(text, add_special_tokens=False)['input_ids']"]
