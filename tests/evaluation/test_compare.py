import json
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
import torch

from runner.data.prepare import held_out
from runner.evaluation.measures.estimates import Bootstrap, Estimate
from runner.evaluation.measures.scores import ScoredRow, Side
from runner.specs.from_config import data_spec
from tests.support.commands import command, plain_model, summary
from tests.support.tiny import make_tokenizer, pair_rows, write_jsonl

HELD = "data.eval_fraction=0.5"


@pytest.fixture(scope="module")
def sweep(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("sweep")
    data = write_jsonl(tmp_path_factory.mktemp("data") / "pairs.jsonl", pair_rows(80))
    jobs = {
        "dpo": ["train.max_steps=20", "train.lr=0.01"],
        "idle": ["rl_method=simpo", "train.lr=1e-9"],
        "kto": ["rl_method=kto", "adapter=qlora"],
        "reward": ["rl_method=reward"],
        "chained": ["adapter=none", f"init_from={root / 'dpo'}"],
        "virtual": ["adapter=prompt_tuning", "engine=trl", "rl_method=sft"],
    }
    for name, overrides in jobs.items():
        tiny.train(f"data.path={data}", HELD, f"output_dir={root / name}", *overrides)
    return root


def held_rows(folder):
    from runner.runs.folder import RunFolder

    return held_out(data_spec(RunFolder(folder).read_config()), make_tokenizer())


def plain_measures(model, start, groups):
    def logps(model, group, side):
        answer = group.completions[side].ids
        logits = model(input_ids=torch.tensor([group.prompt.ids + answer])).logits[0, -len(answer) - 1 : -1]
        return logits.log_softmax(-1)[range(len(answer)), answer]

    rows = [[logps(each, group, side) for each in (model, start) for side in (0, 1)] for group in groups]
    return {
        "accuracy": np.mean([bool(good.mean() > bad.mean()) for good, bad, _, _ in rows]),
        "ratio_accuracy": np.mean([bool((good - was).sum() > (bad - had).sum()) for good, bad, was, had in rows]),
        "logp": float(torch.cat([row[0] for row in rows]).mean()),
        "drift": float(torch.cat([row[side] - row[side + 2] for row in rows for side in (0, 1)]).abs().mean()),
    }


def test_measures_equal_a_plain_computation(tiny, sweep, capsys):
    status, out, _ = command(capsys, "compare", sweep)
    table, base, groups = summary(sweep), tiny.model(), held_rows(sweep / "dpo")
    assert status == 0 and len(groups) == 40
    models = {
        "dpo": (plain_model(base, sweep / "dpo/final"), plain_model(base)),
        "kto": (plain_model(base, sweep / "kto/final", "nf4"), plain_model(base, None, "nf4")),
        "chained": (plain_model(sweep / "chained/final"), plain_model(base, sweep / "dpo/final")),
        "virtual": (plain_model(base, sweep / "virtual/final"), plain_model(base)),
    }
    for name, (model, start) in models.items():
        expected = plain_measures(model, start, groups)
        assert {key: float(table[name][key]) for key in expected} == pytest.approx(expected, abs=1e-4), name
    untrained = plain_measures(models["dpo"][1], models["dpo"][1], groups)
    assert float(table[f"untrained ({base.name})"]["logp"]) == pytest.approx(untrained["logp"], abs=1e-4)

    judge = plain_model(base, sweep / "reward/final", classifier=True)
    scores = [[float(judge(torch.tensor([g.prompt.ids + c.ids])).logits) for c in g.completions] for g in groups]
    assert float(table["reward"]["accuracy"]) == pytest.approx(np.mean([good > bad for good, bad in scores]))
    assert table["reward"]["table"] != table["dpo"]["table"] and not table["reward"]["logp"]
    ranked = sorted((row for row in table.values() if row["rank"] and row["logp"]), key=lambda row: row["rank"])
    standings = [(bool(row["flag"]), -float(row["score"])) for row in ranked]
    assert standings == sorted(standings) and {row["ranked_by"] for row in ranked} == {"score"}
    assert all(name in out for name in table)


def test_says_whether_the_order_can_be_trusted(sweep, tmp_path, capsys):
    runs = sweep / "idle", sweep / "dpo"
    out = command(capsys, "compare", *runs, "--out", tmp_path, "--by=accuracy", "--allow-flagged")[1]
    assert "By accuracy, dpo leads every other run" in out and "accuracy of dpo is above that of the untrained" in out
    shutil.copytree(sweep / "idle", tmp_path / "one")
    shutil.copytree(sweep / "idle", tmp_path / "two")
    out = command(capsys, "compare", tmp_path)[1]
    assert "one cannot be told apart from two" in out and "cannot be told apart from the untrained" in out


def test_answers_are_those_of_plain_transformers_and_the_card_reports_them(tiny, sweep, tmp_path, capsys):
    run = shutil.copytree(sweep / "dpo", tmp_path / "run")
    out = command(capsys, "compare", run)[1]
    groups, stored = held_rows(run), json.loads((run / "scores.json").read_text())
    room = max(answer["tokens"] for answer in stored["start"]["answers"].values())
    for name, adapter in (("untrained", None), ("run", run / "final")):
        model, written = plain_model(tiny.model(), adapter), []
        for ids in (group.prompt.ids for group in groups):
            written.append(model.generate(input_ids=torch.tensor([ids]), max_new_tokens=room)[0, len(ids) :].tolist())
        row = summary(run)[name]
        assert float(row["length"]) == pytest.approx(np.mean([len(ids) for ids in written]))
        assert float(row["unfinished"]) == pytest.approx(np.mean([ids[-1] != 2 for ids in written]))
    longer = np.mean([(np.sign(len(g.completions[0].ids) - len(g.completions[1].ids)) + 1) / 2 for g in groups])
    assert f'"The longer answer wins" would score {longer:.0%}' in " ".join(out.split()) and "no stop" in out

    command(capsys, "export", run, tmp_path / "merged")
    for card in (run / "final/README.md", tmp_path / "merged/README.md"):
        assert f"| {float(row['score']):.1%} |" in card.read_text()
        assert f"is {float(row['forgetting']):.3f} nats" in card.read_text()
    page = Page(run / "report.html").text
    assert "Gain against forgetting" in page and stored["trained"]["forgetting"]["most_changed"][0]["after"] in page


def test_the_retain_options_change_the_prompts_and_the_limit(sweep, tmp_path, capsys):
    run = shutil.copytree(sweep / "dpo", tmp_path / "run")
    assert "of its own samples" in command(capsys, "compare", run, "--retain-limit=1e-6")[1]
    on_samples = summary(run)["run"]
    assert "beyond retain.limit=1e-06" in on_samples["flag"] and on_samples["choice"] == "False"
    prompts = write_jsonl(tmp_path / "mine.jsonl", [{"prompt": f"{n} {m}"} for n in range(4) for m in range(5)])
    assert "prompts of retain.path" in command(capsys, "compare", run, "--retain", prompts, "--retain-limit=99")[1]
    assert summary(run)["run"]["forgetting"] != on_samples["forgetting"]
    assert "retain.limit" not in summary(run)["run"]["flag"]


def test_scores_are_kept_until_the_model_or_the_options_change(sweep, tmp_path, capsys):
    run = shutil.copytree(sweep / "dpo", tmp_path / "run")
    command(capsys, "compare", run)
    first = summary(run)["run"]
    assert "Scoring" not in command(capsys, "compare", run)[1] and summary(run)["run"] == first
    shutil.copy(sweep / "idle/final/adapter_model.safetensors", run / "final")
    command(capsys, "compare", run)
    assert summary(run)["run"]["logp"] != first["logp"]
    (run / "scores.json").write_text("[")
    assert "--rows 40 scores all" in command(capsys, "compare", run, "--rows=9")[1]
    assert summary(run)["run"]["rows"] == "9"


@pytest.mark.full
def test_different_evaluation_data(tiny, sweep, tmp_path, capsys):
    data = (sweep / "dpo/config.yaml").read_text().partition("\ndata:\n  path: ")[2].partition("\n")[0]
    fewer = tiny.train(f"data.path={data}", "data.eval_fraction=0.1")
    out = command(capsys, "compare", sweep / "dpo", fewer.path, "--out", tmp_path)[1]
    assert "Only the 8 rows held out by all" in out

    elsewhere = write_jsonl(tmp_path / "other.jsonl", pair_rows(12, seed=5))
    runs = [sweep / "dpo", tiny.train(f"data.path={elsewhere}", HELD).path, tiny.train().path]
    out = command(capsys, "compare", *runs, "--out", tmp_path)[1]
    assert "ranked apart" in out and "It held out no rows" in out
    command(capsys, "compare", *runs, "--out", tmp_path, "--data", elsewhere)  # one run trained on half of it
    assert {(row["table"], row["rows"]) for row in summary(tmp_path).values()} == {("1", "6")}


def test_a_template_makes_another_start_and_a_huge_model_is_not_loaded(tiny, tmp_path, capsys):
    for name, overrides in (("own", []), ("plain", ["model.chat_template=plain"]), ("huge", ["adapter=none"])):
        tiny.train(HELD, f"output_dir={tmp_path / name}", *overrides)
    file = tmp_path / "huge/final/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"intermediate_size": 2**36}))
    command(capsys, "compare", tmp_path, "--answers=0")
    table = summary(tmp_path)
    assert table["untrained (start of own)"]["logp"] != table["untrained (start of plain)"]["logp"]
    assert "on a larger one" in table["huge"]["problem"]


def test_task_reward_is_of_each_models_own_answers(tiny, tmp_path, capsys):
    online = ["rl_method.rewards=[length:2]", "rl_method.reward_weights=[3]", "rl_method.max_completion_length=5"]
    tiny.train("rl_method=grpo", *online, "rl_method.num_generations=2", HELD, f"output_dir={tmp_path / 'grpo'}")
    run = tiny.train("rl_method=sft", "train.max_steps=15", "train.lr=0.02", HELD, f"output_dir={tmp_path / 'sft'}")
    command(capsys, "compare", tmp_path)
    model, lengths = plain_model(tiny.model(), run.final), []
    for group in held_rows(run.path):
        ids = model.generate(input_ids=torch.tensor([group.prompt.ids]), max_new_tokens=5, do_sample=False)
        lengths.append(ids.shape[1] - len(group.prompt))
    row = summary(tmp_path)["sft"]
    assert row["ranked_by"] == "reward" and len(set(lengths)) > 1
    assert float(row["reward"]) == pytest.approx(np.mean([-3 * abs(length - 2) / 2 for length in lengths]), abs=1e-5)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.text += data


def test_broken_runs_are_listed_and_text_stays_text(tiny, tmp_path, capsys):
    markup, root = '<script>alert(1)</script> [red] "', tmp_path / "runs"
    rows = [{"prompt": f"{markup} {n}", "chosen": " waa", "rejected": " wab"} for n in range(8)]
    run = tiny.train(f"data.path={write_jsonl(tmp_path / 'rows.jsonl', rows)}", HELD)
    name = '=1+1 <img src=x onerror="a">[bold]\x1b[2J'
    for copy in (name, "failed", "running", "damaged", "no-weights"):
        shutil.copytree(run.path, root / copy)
    (root / "failed/result.json").write_text(json.dumps({"status": "failed", "error": f"@SUM(1) {markup}"}))
    (root / "running/result.json").unlink()
    (root / "damaged/config.yaml").write_text("{")
    (root / "no-weights/final/adapter_model.safetensors").write_text("cut")

    status, out, _ = command(capsys, "compare", root)
    shown = name.replace("\x1b", "\\x1b")
    assert status == 0 and shown in out and "\x1b" not in out and out.count("Not ranked") == 4
    table = summary(root)
    assert table[f"'{shown}"]["rank"] == "1" and table["failed"]["problem"].startswith("'@SUM")
    assert [table[name]["status"] for name in ("failed", "running", "damaged")] == [
        "failed",
        "unfinished",
        "unreadable",
    ]
    page = Page(root / "report.html")
    assert not page.tags & {"script", "img", "link"} and not page.attributes & {"src", "href", "onerror"}
    assert shown in page.text and page.text.count(markup) == 4 and "polyline" in page.tags


def test_refusals(sweep, tmp_path, capsys):
    for arguments, message in [
        ([tmp_path], "holds no run"),
        ([sweep, tmp_path / "absent"], "There is no folder"),
        ([sweep, "--rows=0"], "at least 1"),
        ([sweep, "--retain-limit=0"], "above 0"),
        ([sweep, "--retain", tmp_path / "absent.jsonl"], "absent.jsonl"),
        ([sweep / "dpo", "--by=reward"], "cannot be measured"),
    ]:
        status, _, error = command(capsys, "compare", *arguments)
        assert status == 2 and message in error


def pairs(wins, copies=1):
    rows = [ScoredRow(str(n), [Side(True, 1, win - 0.5, 0, 0), Side(False, 1, 0, 0, 0)]) for n, win in enumerate(wins)]
    return rows * copies


def accuracy(rows):
    return Bootstrap(rows).measure(rows, is_reward_model=False)["accuracy"]


def test_intervals_are_binomial_paired_and_by_prompt():
    wins = np.arange(400) < 280
    margin = 1.96 * (0.7 * 0.3 / 400) ** 0.5
    assert accuracy(pairs(wins)).interval == pytest.approx((0.7 - margin, 0.7 + margin), abs=0.004)
    assert accuracy(pairs(wins, copies=3)).interval == pytest.approx(accuracy(pairs(wins)).interval)
    # The two intervals overlap widely, and only pairing tells them apart.
    assert (accuracy(pairs(np.arange(400) < 290)) - accuracy(pairs(wins))).differs_from_zero
    assert not (accuracy(pairs(np.arange(400) >= 110)) - accuracy(pairs(wins))).differs_from_zero
    logps = -np.linspace(20, 60, 50)
    same, rounded, better = (Estimate(x.mean(), x, x) for x in (logps, logps * (1 - 1e-6), logps + 0.01))
    assert (better - same).differs_from_zero and not (rounded - same).differs_from_zero
    assert not (accuracy(pairs([1] * 4)) - accuracy(pairs([0] * 4))).differs_from_zero


def test_labelled_answers_meet_within_their_prompt_or_else_across():
    scores = [(True, 4), (False, 3), (True, 2), (False, 1)]
    for prompts, expected in (("aabb", 1.0), ("abcd", 0.75)):
        rows = [ScoredRow(p, [Side(good, 1, logp, 0, 0)]) for p, (good, logp) in zip(prompts, scores, strict=True)]
        assert accuracy(rows).value == expected
