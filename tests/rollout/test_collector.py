"""Episodes with tools and environments."""

import json

import pytest
from datasets import Dataset
from transformers import AutoModelForCausalLM, TrainerState
from trl import GRPOConfig, GRPOTrainer

from runner.check.resolve import resolve
from runner.config.schema import RunConfig
from runner.config.sections.data import DataConfig
from runner.core.errors import Refusal
from runner.core.group import Group
from runner.core.prompt import Prompt
from runner.engines.collector import RolloutCollector
from runner.methods.grpo import GRPO
from runner.rendering.renderer import Renderer
from runner.rewards.registry import RewardSet
from runner.rewards.samples import reward_metrics
from runner.rollout.limits import RolloutFailed
from runner.specs.from_config import data_spec
from tests.engines.trl.support import script_the_generator
from tests.rollout import episodes
from tests.rollout.episodes import Script, call_text, tokenizer_for
from tests.support.harness import Opened, assert_same_gradients, gradients_of
from tests.support.tiny import make_model, write_jsonl

MODULE = episodes.__name__
ROWS = [{"prompt": [{"role": "user", "content": text}], "goal": goal} for text, goal in (("Count.", 3), ("Go on.", 5))]


@pytest.fixture(autouse=True)
def no_thread_is_left_waiting():
    episodes.released.clear()
    yield
    episodes.released.set()


def collect(turns, template="chatml", tools=("divide", "echo"), **keys):
    tokenizer = tokenizer_for(template)
    method = GRPO(tools=[f"{MODULE}.{name}" for name in tools], **keys)
    data = data_spec(RunConfig(data=DataConfig(max_length=4096)))
    collector = RolloutCollector(method, tokenizer, data, [tokenizer.eos_token_id], RewardSet())
    script, groups = Script(tokenizer, turns), [Group(Prompt([]), [], ROWS[0])]
    (samples,), _ = collector.collect(script, groups, [[0] * 4], len(turns), collector.sampling, TrainerState())
    return samples, collector


def results(sample):
    return [turn["content"] for turn in sample.turns if turn["role"] == "tool"]


@pytest.mark.parametrize("template", ["chatml", "qwen2_5", "qwen3_instruct_2507", "llama3_1", "llama3_2"])
def test_an_episode_has_the_tokens_of_its_whole_chat(template):
    turns = [call_text(template, "divide", a=6, b=4), call_text(template, "echo", word="ab"), "Done."]
    (sample,), collector = collect([turns], template)
    tokenizer = collector.rewarder.tokenizer
    assert results(sample) == ["1.5", "abab"]
    whole = tokenizer.apply_chat_template(
        sample.prompt_turns + sample.turns,
        tools=[episodes.divide, episodes.echo],
        tokenize=False,
        date_string="26 Jul 2024",
    )
    assert tokenizer.decode(sample.prompt.ids + sample.ids) == whole.rstrip("\n")
    trained = [token for token, is_sampled in zip(sample.ids, sample.mask, strict=True) if is_sampled]
    assert tokenizer.decode(trained) == "".join(turn + tokenizer.eos_token for turn in turns)


def test_reasoning_stays_as_it_was_sampled_though_the_template_would_drop_it():
    first = "<think>\nhm\n</think>\n\n" + call_text("qwen3", "divide", a=1, b=2).replace(": ", ":   ")
    (sample,), _ = collect([[first, "Half."]], "qwen3")
    between = "<|im_end|>\n<|im_start|>user\n<tool_response>\n0.5\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    assert sample.text == f"{first}{between}Half."
    assert sample.turns[0]["reasoning_content"] == "hm"


def test_a_call_of_llama_is_read_whichever_stop_ends_it():
    tokenizer = tokenizer_for("llama3_1")
    ids = tokenizer.encode(f"<|python_tag|>{call_text('llama', 'echo', word='a')}<|eom_id|>", add_special_tokens=False)
    (call,) = Renderer(tokenizer).parse_message([], ids, [], [tokenizer.eos_token_id, ids[-1]])["tool_calls"]
    assert call["function"] == {"name": "echo", "arguments": {"word": "a"}}


def test_what_goes_wrong_in_a_call_is_its_result(caplog):
    calls = {
        "division by zero": call_text("", "divide", a=1, b=0),
        "unexpected keyword argument 'c'": call_text("", "divide", c=1),
        "Tool square not found": call_text("", "square", a=1),
        "bye": call_text("", "leave"),
        "so long": call_text("", "leave_async"),
        "stall did not return within 0.5 s": call_text("", "stall"),
        "stall_async did not return within 0.5 s": call_text("", "stall_async"),
    }
    malformed = ['<tool_call>\n{"name": "divide", \n</tool_call>', "<tool_call>[1]</tool_call>", '<tool_call>{"na']
    fine = call_text("", "divide", a=1, b=1)
    scripts = [[text, fine, "Sorry."] for text in [*calls.values(), *malformed]]
    samples, collector = collect(
        scripts, tools=("divide", "leave", "leave_async", "stall", "stall_async"), tool_timeout=0.5
    )
    for sample, expected in zip(samples, [*calls, *["Malformed"] * 3], strict=True):
        failed, worked = results(sample)
        assert failed.startswith("{'error': ") and expected in failed
        assert (worked, sample.turns[-1]["content"]) == ("1.0", "Sorry.")
    metrics = reward_metrics(collector.method, [], [samples])
    assert [metrics[f"tools/{name}"] for name in ("call_frequency", "failure_frequency", "mean_turns")] == [2, 0.5, 3]
    assert "The tool stall did not return within rl_method.tool_timeout=0.5 s" in caplog.text


def test_turns_and_length_bound_an_episode():
    call = call_text("", "echo", word="a" * 20)
    (sample,), _ = collect([[call] * 9], max_turns=3, max_completion_length=2000)
    assert [turn["role"] for turn in sample.turns] == ["assistant", "tool", "assistant", "tool", "assistant"]
    (no_room,), _ = collect([[call] * 9], max_completion_length=100)
    assert (len(no_room.turns), no_room.cut_off, all(no_room.mask)) == (1, False, True)
    (cut,), _ = collect([[call] * 9], max_completion_length=160)
    assert (len(cut.ids), cut.cut_off, len(cut.turns), "tool_calls" in cut.turns[-1]) == (160, True, 3, False)


def test_episodes_that_start_differently_have_their_own_prompts():
    samples, _ = collect([["A."], ["B."], ["C."]], tools=(), environment=f"{MODULE}.Dice")
    assert [sample.text for sample in samples] == ["A.", "B.", "C."]
    assert len({tuple(sample.prompt.ids) for sample in samples}) == 3


def test_an_environment_that_never_starts_is_named():
    with pytest.raises(RolloutFailed, match=r"reset of Stuck did not return within 0.2 s.*rl_method.tool_timeout"):
        collect([["A."]], tools=(), environment=f"{MODULE}.Stuck", tool_timeout=0.2)


@pytest.fixture
def run_on(tiny, tmp_path):
    def overrides(template, *more):
        tokenizer = tokenizer_for(template)
        ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
        make_model(max_position_embeddings=4096, **ids).save_pretrained(tmp_path / "model")
        tokenizer.save_pretrained(tmp_path / "model")
        data = write_jsonl(tmp_path / "rows.jsonl", ROWS)
        common = ["rl_method=grpo", "adapter=none", "train.batch_size=2", "data.shuffle=false", "data.max_length=4096"]
        return [f"model.path={tmp_path / 'model'}", f"data.path={data}", *common, *more]

    return overrides


@pytest.mark.parametrize(
    ("template", "pack_tokens"), [("qwen2_5", 1500), pytest.param("llama3_1", 9000, marks=pytest.mark.full)]
)
def test_the_step_equals_that_of_trl_with_its_own_tool_loop(tiny, run_on, monkeypatch, tmp_path, template, pack_tokens):
    tokenizer, write = tokenizer_for(template), lambda *name, **arguments: call_text(template, *name, **arguments)
    script = Script(
        tokenizer,
        [
            [write("add", step=3), "Three."],
            [write("add", step=1), write("echo", word="no"), write("add", step=9)],
            [write("add", step="many", extra=1), "It failed, " * 60],
            ["No tools."],
        ],
    )
    script_the_generator(monkeypatch, lambda _, *arguments: script.generate(*arguments))
    keys = f"tools=[{MODULE}.echo] environment={MODULE}.Counter rewards=[{MODULE}.effort] reward_weights=[0.5]"
    keys += " num_generations=4 max_turns=3 max_completion_length=400 loss_type=dr_grpo"
    settings = run_on(template, f"train.pack_tokens={pack_tokens}", *(f"rl_method.{key}" for key in keys.split()))
    opened = Opened(tiny, *settings)
    plan, logged = next(opened.engine.feed.steps(0))
    loss, gradients = opened.engine.stepper.backward(plan)["loss"], gradients_of(opened.parameters)

    class Scripted(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            """Finds each episode by what it has written so far."""
            if len(prompt_ids) == 8:
                return [script.ids(row % 4, 0) for row in range(8)], None, None
            texts = [tokenizer.decode(ids) for ids in prompt_ids]
            members = [next(m for m, turns in enumerate(script.turns) if turns[0] in text) for text in texts]
            done = [sum(turn in text for turn in script.turns[m]) for m, text in zip(members, texts, strict=True)]
            return [script.ids(*each) for each in zip(members, done, strict=True)], None, None

    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    model.load_state_dict(opened.parameters)
    sizes = {"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": 400}
    arguments = GRPOConfig(
        str(tmp_path / "trl"), **sizes, loss_type="dr_grpo", reward_weights=[0.5], max_tool_calling_iterations=2,
        use_cpu=True, bf16=False, activation_checkpointing=False,
    )  # fmt: skip
    tools = {"tools": [episodes.echo], "environment_factory": episodes.Counter}
    trainer = Scripted(
        model, lambda completions, environments, **_: episodes.effort(completions, environments), arguments,
        Dataset.from_list(ROWS), processing_class=tokenizer, **tools,
    )  # fmt: skip
    trainer.current_gradient_accumulation_steps = 1
    model.train()
    batch = trainer._generate_and_score_completions([row for row in ROWS for _ in range(4)])
    expected = trainer.compute_loss(model, batch)
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    assert_same_gradients(gradients, gradients_of(dict(model.named_parameters())))
    theirs = {name: values[0] for name, values in trainer._metrics["train"].items() if name in logged}
    assert {"tools/failure_frequency", "rewards/Counter/mean", "completions/clipped_ratio"} < theirs.keys()
    assert {name: logged[name] for name in theirs} == pytest.approx(theirs)

    transcript = json.loads(opened.job.folder.samples_file.read_text())["completions"][0]
    assert [turn["content"] for turn in transcript["messages"]] == ["Count. Reach 3.", "", "3", "Three."]
    assert transcript["rewards"] == {"effort": 3.1, "Counter": 0}


@pytest.mark.parametrize(
    ("template", "keys", "message"),
    [
        ("smollm2", "tools=[@echo]", "model.chat_template=chatml"),
        ("chatml", "tools=[@undocumented]", "undocumented cannot be described"),
        ("chatml", "tools=[@echo,@echo]", "Two tools have the name echo"),
        ("chatml", "tools=[@Counter]", "rl_method.environment"),
        ("chatml", "environment=@Script", "has no reset"),
        ("chatml", "environment=@Dice rewards=[]", "has no get_reward"),
        ("chatml", "tools=[@echo] rewards=[@effort]", "needs a column environments"),
        ("chatml", "tools=[@echo] max_completion_length=4000", r"Set data.max_length=4\d\d\d"),
    ],
)
def test_what_cannot_work_is_refused_before_the_model_loads(tiny, run_on, template, keys, message):
    settings = [f"rl_method.{key}".replace("@", f"{MODULE}.") for key in ["rewards=[length:4]", *keys.split()]]
    with pytest.raises(Refusal, match=message):
        resolve(tiny.config(*run_on(template, *settings)), launching=False)
