"""Serves a GGUF file with llama-server, and compares its tokens, stops and answers with the trained model's."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from runner.core.errors import Refusal, RowError
from runner.core.prompt import Prompt
from runner.core.row import shared_length
from runner.core.wording import counted
from runner.inference.prompting import Decoding, Prompter
from runner.publishing.gguf.tools import LlamaCpp, LlamaServer, ServerError
from runner.rendering.messages import TextOrDicts, as_plain
from runner.rendering.renderer import Renderer
from runner.rendering.tokenizer import load_tokenizer
from runner.rendering.tool_schemas import parse_tools
from runner.rollout.generator import Episode
from runner.specs.frozen import thaw

log = logging.getLogger(__name__)

ROWS, ANSWERS, ANSWER_TOKENS, LONGEST_ANSWERED = 64, 8, 48, 1024
CANDIDATES = 64  # of llama.cpp's next tokens, among which ours is sought
FORCE = 1e4  # a bias that makes a token the next one
# In nats a token, far beyond what the usual 4-bit types cost.
BROKEN_GAP = 1.0

_QUESTION = {"role": "user", "content": "Naïve café owners paid 1,234.50 €.\n\nWhy?  Answer in 日本語 (briefly)."}
_FIRST = [{"role": "user", "content": "Hello!"}, {"role": "assistant", "content": "Hi. How can I help?"}]
# What held-out rows often lack: a system turn, several turns, digits and other scripts.
PROBES = ([_QUESTION], [{"role": "system", "content": "Be brief."}, _QUESTION], [*_FIRST, _QUESTION])


@dataclass(frozen=True)
class Case:
    prompt: TextOrDicts
    arguments: dict[str, Any]  # of the chat template
    ids: list[int]  # as training has them


@dataclass
class Report:
    faults: list[str] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def check_gguf(prompter: Prompter, file: Path, tools: LlamaCpp) -> Report:
    log.info("Checking %s in llama-server.", file.name)
    report = Report()
    cases, origin = _cases(prompter, report)
    limit = min(LONGEST_ANSWERED, prompter.generator.context - ANSWER_TOKENS)
    asked = [case.ids for case in cases if len(case.ids) < limit][:ANSWERS]
    answers = prompter.answer([Prompt(ids) for ids in asked], Decoding(ANSWER_TOKENS))
    stops = prompter.stop_ids
    prompter.unload()
    try:
        with tools.serving(file, max(map(len, asked), default=0) + 2 * ANSWER_TOKENS) as server:
            _compare_tokens(server, prompter, cases, origin, report)
            _compare_stops(server, prompter, stops, answers, report)
            _compare_answers(server, asked, answers, prompter.render("a", chat=False).ids[-1], report)
    except ServerError as error:
        report.faults.append(str(error))
    return report


def _rows(prompter: Prompter, tokenizer: Any) -> tuple[list[tuple[TextOrDicts, dict[str, Any]]], str]:
    """The run's prompts with their template arguments, and which rows they are from."""
    from runner.data.prepare import held_out

    groups = []
    if prompter.trained.saved.run:
        groups = held_out(prompter.data, tokenizer)[:ROWS]
    rows = []
    for group in groups:
        prompt = group.extras["prompt"] or tokenizer.decode(group.completions[0].ids[1:64])  # raw text has none
        tools = parse_tools(group.extras.get("tools"))
        rows.append((prompt, {"tools": tools} if tools else {}))
    if rows:
        return rows, "held-out"
    first = islice(prompter.local_examples(), ROWS)
    return [(as_plain(row.prompt), row.template_arguments) for row in first if row.prompt], "from training"


def _cases(prompter: Prompter, report: Report) -> tuple[list[Case], str]:
    """Rendered by the tokenizer that the run trained with, so that a change to the saved one shows too."""
    trained = prompter.trained
    tokenizer = prompter.tokenizer
    try:
        if trained.saved.run:
            tokenizer = load_tokenizer(trained.policy.vocabulary.tokenizer)
        rows, origin = _rows(prompter, tokenizer)
    except (Refusal, RowError) as error:
        log.warning("The run's rows cannot be read, so only built-in prompts are checked. %s", error)
        rows, origin = [], ""
    renderer = Renderer(tokenizer, prompter.data.rendering)
    controls = tokenizer.all_special_tokens
    # Training reads a control token in a turn as text, and no server does.
    rows = [row for row in rows if isinstance(row[0], str) or not any(token in str(row[0]) for token in controls)]
    probes = PROBES if prompter.is_chat else [_QUESTION["content"]]
    if is_dated := "strftime_now" in str(tokenizer.chat_template):
        report.findings.append("The template prints a date: a server prints today's, and training a fixed one.")
    cases = []
    for prompt, arguments in [*rows, *((probe, {}) for probe in probes)]:
        with suppress(RowError):
            ids = renderer.render_prompt(prompt, arguments).ids
            arguments = thaw(renderer.spec.template_arguments) | arguments
            if is_dated and isinstance(prompt, list):
                ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, **arguments)["input_ids"]
            if not (renderer.spec.fold_system and prompt is PROBES[1]):
                cases.append(Case(prompt, arguments, ids))
    if not cases:
        report.faults.append("Tokens: the chat template accepts none of the prompts, so nothing could be compared.")
    return cases, f"{len(rows)} {origin}" if rows else "none from the run"


def _compare_tokens(
    server: LlamaServer, prompter: Prompter, cases: Sequence[Case], origin: str, report: Report
) -> None:
    differing = []
    for case in cases:
        text = case.prompt
        if isinstance(text, list):
            arguments = dict(case.arguments)
            tools = {"tools": arguments.pop("tools")} if "tools" in arguments else {}
            text = server.ask("apply-template", messages=text, chat_template_kwargs=arguments, **tools)["prompt"]
        if (theirs := server.ask("tokenize", content=text, add_special=True)["tokens"]) != case.ids:
            differing.append((case.ids, theirs))
    if not differing:
        report.findings.append(f"Tokens: the same ids for all {counted(len(cases), 'prompt')} ({origin}).")
        return
    start = shared_length(*differing[0])
    near = slice(max(start - 2, 0), start + 5)
    ours, theirs = (prompter.tokenizer.convert_ids_to_tokens(ids[near]) for ids in differing[0])
    report.faults.append(
        f"Tokens: {len(differing)} of {counted(len(cases), 'prompt')} ({origin}) differ. Around token {start} of the "
        f"first, training has {ours} and llama.cpp {theirs}. The chat template or the tokenizer is not training's."
    )


def _compare_stops(
    server: LlamaServer, prompter: Prompter, stops: list[int], answers: Sequence[Episode], report: Report
) -> None:
    """Each stop is forced, and so is each other control token that the model writes."""
    tokenizer = prompter.tokenizer
    written = {token for answer in answers for token in answer.ids} & set(tokenizer.get_added_vocab().values())
    opening, faults = prompter.render("Hello", chat=False).ids, []
    for token in dict.fromkeys([*stops, *sorted(written)]):
        forced = server.ask("completion", prompt=opening, n_predict=2, temperature=0, logit_bias=[[token, FORCE]])
        if (forced["stop_type"] == "eos") != (token in stops):
            theirs, ours = ("goes on after", "ends") if token in stops else ("stops at", "goes on")
            faults.append(
                f"Stops: llama.cpp {theirs} {tokenizer.convert_ids_to_tokens(token)}, where the model {ours}."
            )
    report.faults += faults
    if not faults:
        report.findings.append(f"Stops: the same, at {' '.join(tokenizer.convert_ids_to_tokens(stops))}.")


def _compare_answers(
    server: LlamaServer, prompts: Sequence[list[int]], answers: Sequence[Episode], filler: int, report: Report
) -> None:
    """llama.cpp is led along our answer, so that every token is compared in the same context."""
    gaps, agreed, whole = list[float](), 0, 0
    for prompt, answer in zip(prompts, answers, strict=True):
        same = 0
        for place, (token, logp) in enumerate(zip(answer.ids, answer.logps, strict=True)):
            theirs = _next_tokens(server, prompt + answer.ids[:place], filler)
            gaps.append(abs(logp - theirs.get(token, min(theirs.values()))))
            same += max(theirs, key=theirs.__getitem__) == token
        agreed, whole = agreed + same, whole + (same == len(answer.ids))
    if not gaps:
        report.findings.append("Answers: not compared, because no prompt leaves room for one.")
        return
    gap, total = sum(gaps) / len(gaps), len(gaps)
    (report.faults if gap > BROKEN_GAP else report.findings).append(
        f"Answers: {whole} of {len(answers)} greedy answers of up to {ANSWER_TOKENS} tokens are the same. Along the "
        f"trained model's {total} tokens, the GGUF prefers the same one in {agreed / total:.1%} of places, and "
        f"its log-probability is off by {gap:.2g} on average."
    )


def _next_tokens(server: LlamaServer, prompt: list[int], filler: int) -> dict[int, float]:
    """The likeliest ones with their log-probs, which the server reports from before any bias.

    It is made to write `filler`, because it fails on a token that holds part of a character.
    """
    settings = {"temperature": 0, "logit_bias": [[filler, FORCE]], "n_probs": CANDIDATES, "cache_prompt": True}
    (place,) = server.ask("completion", prompt=prompt, n_predict=1, **settings)["completion_probabilities"]
    return {each["id"]: each["logprob"] for each in place["top_logprobs"]}
