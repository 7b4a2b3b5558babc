"""The example in a model card: it loads the model, and prompts it as training did."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from runner.config.credentials import without_secrets
from runner.core.errors import RowError
from runner.core.row import shared_length
from runner.models.base.loading import plain_model
from runner.models.start import pin_to_run
from runner.publishing.card.loading import LoadingCode, describe_loading
from runner.rendering.messages import TextOrDicts
from runner.rendering.renderer import Renderer
from runner.runs.folder import RunFolder
from runner.specs.frozen import FrozenMap, thaw
from runner.specs.model import PolicySpec
from runner.specs.rendering import RenderingSpec

QUESTION, ANSWER = {"role": "user", "content": "Hello!"}, {"role": "assistant", "content": "Hi."}
TEXT = "Once upon a time"
LONGEST_ENDING = 4  # tokens, such as a terminator or the header of a next turn


def final_code(
    model: Any, folder: Path, renderer: Renderer, policy: PolicySpec, run: RunFolder, *, is_chat: bool
) -> str:
    """Return the example for the final/ of `run`. `model` has just been saved to `folder`."""
    loading = describe_loading(model, folder, policy)
    dtype = "fp32"  # in which training saves a whole model
    if loading.is_adapter:
        dtype = policy.compute_dtype
        start = plain_model(model).base_spec
        if not Path(start.path).is_dir():  # the run knows the commit of a base from the hub
            loading.options["revision"] = repr(pin_to_run(start, run).revision)
    return example_code(loading, renderer, name=".", dtype=dtype, is_chat=is_chat, scores=policy.scalar_head)


def example_code(
    loading: LoadingCode, renderer: Renderer, *, name: str, dtype: str, is_chat: bool, scores: bool
) -> str:
    """Return a program that prints the model's answer to a prompt, or with `scores` a reward model's score of one."""
    lines = _prompt_lines(renderer.tokenizer, renderer.spec, is_chat=is_chat, scores=scores)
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


def _prompt_lines(tokenizer: Any, rendering: RenderingSpec, *, is_chat: bool, scores: bool) -> list[str]:
    """Return the lines that set `ids`, with the tokenizer's own calls wherever those give training's ids."""
    public_arguments = without_secrets(thaw(rendering.template_arguments))
    turns = [QUESTION, ANSWER] if scores else [QUESTION]
    arguments = {"add_generation_prompt": not scores, **public_arguments}
    if is_chat:
        # A key that is not a name cannot be written as a keyword, and no template could read it.
        keywords = ", ".join(f"{key}={value!r}" for key, value in arguments.items() if str(key).isidentifier())
        lines = [f"chat = {turns!r}", f"ids = tokenizer.apply_chat_template(chat, {keywords})['input_ids']"]
    else:
        lines = [f"ids = tokenizer({TEXT!r})['input_ids']"]

    renderer = Renderer(tokenizer, replace(rendering, template_arguments=FrozenMap(public_arguments)))
    prompt: TextOrDicts = [QUESTION] if is_chat else TEXT
    try:
        if scores:
            trained = renderer.answered_ids(prompt, [ANSWER] if is_chat else "")
        else:
            trained = renderer.render_prompt(prompt).ids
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
