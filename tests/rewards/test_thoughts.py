"""Only the text after a thought is an answer, and rewards see a tag that the prompt opened."""

import json

import pytest
import torch
from transformers import TrainerState

from runner.config.schema import RunConfig
from runner.config.sections.data import DataConfig
from runner.core.group import Group
from runner.engines.collector import RolloutCollector
from runner.methods.grpo import GRPO
from runner.rendering.renderer import Renderer
from runner.rendering.thoughts import extract_answer
from runner.rewards.builtin import BUILT_IN
from runner.rewards.registry import RewardRegistry
from runner.specs.from_config import data_spec
from runner.specs.rollout import RewardSpec
from tests.rollout import episodes
from tests.rollout.episodes import Script, call_text, tokenizer_for
from tests.support.tiny import TEMPLATE, column, pair_rows, write_jsonl

QUESTION = [{"role": "user", "content": "Reason inside <think> tags. What is 4 + 5?"}]
MARKS = [
    ("<think>", "</think>\n\n"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought\n", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
]


@pytest.mark.parametrize("name", ["exact_match", "final_number", "math"])
@pytest.mark.parametrize(("opening", "closing"), MARKS)
def test_an_answer_inside_a_thought_is_not_paid(name, opening, closing):
    completions = [
        rf"{opening}\boxed{{7}}? No.{closing}9",
        rf"\boxed{{7}}? No.{closing}9",
        rf"{opening}\boxed{{9}}? No.{closing}7",
        rf"{opening}\boxed{{9}}",
        rf"{opening}Hm.{closing}9{opening}or 9",
        rf"{opening}Hm.{closing}<answer> 9 </answer> in 2 steps",
    ]
    assert BUILT_IN[name]("")(completions, answer=["9"] * 6) == [1, 1, 0, 0, 0, 1]


@pytest.mark.parametrize("template", ["qwen3", "glm4moe", "gptoss", "mistral_medium_3_5"])
def test_the_answer_is_found_in_what_a_real_template_writes(template):
    tokenizer = tokenizer_for(template)
    tokenizer.bos_token = "<s>"
    turn = {"role": "assistant", "content": "Nine", "reasoning_content": "Seven?", "thinking": "Seven?"}
    written = tokenizer.apply_chat_template([{"role": "user", "content": "Sum?"}, turn], tokenize=False)
    written = written.partition("Sum?")[2]
    assert extract_answer(written[: written.index("Nine") + 4]) == "Nine"
    assert extract_answer(written[: written.index("Seven?") + 6]) is None


def opening_of(tokenizer, prompt, **arguments):
    return Renderer(tokenizer).opened_tags(prompt, Renderer(tokenizer).render_prompt(prompt, arguments).ids)


def test_what_a_prompt_opens():
    thinking, plain = tokenizer_for("qwen3_5_think"), tokenizer_for("chatml")
    assert opening_of(thinking, QUESTION) == "<think>\n"
    assert opening_of(thinking, QUESTION, enable_thinking=False) == ""
    assert opening_of(plain, QUESTION) == ""
    assert opening_of(plain, [*QUESTION, {"role": "assistant", "content": "<think>Well,"}]) == "<think>Well,"
    assert opening_of(plain, "Let me see.\n<think>") == "<think>"
    assert opening_of(plain, "Use <think> tags.") == ""
    for header, opened in (("", ""), ("<plan>", "<plan>"), ("<think>Okay,", "<think>Okay,")):
        custom = tokenizer_for("chatml")
        custom.chat_template = TEMPLATE.replace("<assistant> {% endif", f"<assistant> {header}{{% endif")
        assert opening_of(custom, QUESTION) == opened


def rewards_of(turns, verbatim=False, **keys):
    """The rewards of scripted completions under a template that opens the thought."""
    tokenizer, method = tokenizer_for("qwen3_thinking_2507"), GRPO(**keys)
    spec = RewardSpec(entries=("final_number", "regex:^<think>"), verbatim=verbatim)
    rewards = RewardRegistry().load(spec, torch.device("cpu"))
    data = data_spec(RunConfig(data=DataConfig(max_length=4096)))
    collector = RolloutCollector(method, tokenizer, data, [tokenizer.eos_token_id], rewards)
    group = Group(Renderer(tokenizer).render_prompt(QUESTION), [], {"prompt": QUESTION, "answer": "9"})
    (samples,), _ = collector.collect(
        Script(tokenizer, turns), [group], [[0]], len(turns), collector.sampling, TrainerState()
    )
    return [sample.rewards for sample in samples]


def test_a_thought_that_the_template_opened_has_no_answer_until_it_ends():
    turns = [["Hm.</think>9"], ["It is 9"], ["9, " * 200], [r"\boxed{9}</think>7"]]
    assert rewards_of(turns) == [[1, 1], [0, 1], [0, 1], [0, 1]]
    # A stored run goes on with the rewards that it had.
    assert rewards_of(turns, verbatim=True) == [[1, 0]] * 4


def test_so_it_is_after_a_tool_call():
    call = "Hm.\n</think>\n\n" + call_text("qwen3", "echo", word="a")
    turns = [[call, "Hm.\n</think>\n\n9"], [call, "It is 9"], [call, "9, " * 200], [call, "9?\n</think>\n\n7"]]
    assert rewards_of(turns, tools=[f"{episodes.__name__}.echo"]) == [[1, 1], [0, 1], [0, 1], [0, 1]]


@pytest.mark.parametrize("engine", ["packed", pytest.param("trl", marks=pytest.mark.full)])
def test_a_run_sees_the_opened_tag(tiny, tmp_path, engine):
    (tmp_path / "open.jinja").write_text(TEMPLATE.replace("<assistant> {% endif", "<assistant> <think> {% endif"))
    rows = [{"prompt": row["prompt"], "answer": list(range(10))} for row in pair_rows()]
    run = tiny.train(
        *("rl_method=grpo", "rl_method.max_completion_length=8", "train.max_steps=1", f"engine={engine}"),
        *(f"model.chat_template={tmp_path / 'open.jinja'}", "model.new_tokens=['<think>']"),
        *(
            f"data.path={write_jsonl(tmp_path / 'rows.jsonl', rows)}",
            "rl_method.rewards=['regex:^<think>',final_number]",
        ),
    )
    texts = [each["text"] for each in json.loads(run.samples_file.read_text().splitlines()[0])["completions"]]
    assert any(word.isdigit() for text in texts for word in text.split())  # which would be paid outside a thought
    assert (column(run, "rewards/regex/mean"), column(run, "rewards/final_number/mean")) == ([1], [0])
