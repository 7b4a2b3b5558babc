import re
import shutil

import pytest
import yaml
from huggingface_hub import ModelCard

import runner
from runner.config.composition.compose import compose
from runner.publishing.card.readme import CardSubject, write_model_card
from runner.runs.folder import RunFolder
from runner.specs.from_config import card_spec
from tests.support.cards import run_card
from tests.support.tiny import TEMPLATE, column, folder_of


def block(card, language):
    return re.search(rf"```{language}\n(.*?)```", card.text, re.DOTALL)[1]


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    base = shutil.copytree(tiny.model(), tmp_path_factory.mktemp("card") / "base")
    (base / "README.md").write_text("---\nlicense: other\nlicense_name: tiny-1.0\nbase_model: org/tiny\n---\n# Tiny")
    overrides = ["data.eval_fraction=0.2", "train.weight_decay=0.1", "train.save_every=1", "train.eval_every=1"]
    return tiny.train(f"model.path={base}", *overrides)


def test_it_has_the_results_the_licence_and_the_settings_that_were_used(run, tmp_path):
    runner.export(run.checkpoint(1), tmp_path)
    before, first, last = column(run, "eval/loss")
    for folder, loss in ((run.final, last), (tmp_path, first)):
        card = ModelCard.load(folder / "README.md")
        assert f"| `loss` | {before:.4g} | {loss:.4g} |" in card.text
        assert (card.data.license_name, card.data.base_model) == ("tiny-1.0", "org/tiny")
    settings = yaml.safe_load(block(card, "yaml"))
    assert settings.keys() == {"adapter", "rl_method", "data", "train"} and settings["adapter"] == {
        "r": 16,
        "alpha": 32,
    }
    assert settings["train"]["weight_decay"] == 0.1 and not {"epochs", "save_every"} & settings["train"].keys()


@pytest.mark.parametrize("kind", ["hf", "adapter"])
def test_its_example_gives_the_models_answer(run, tmp_path, monkeypatch, capsys, kind):
    runner.export(run.path, tmp_path, format=kind)
    expected = runner.generate(run.path, "Hello!", max_new_tokens=128)[0]
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    exec(block(ModelCard.load(tmp_path / "README.md"), "python"), {})
    assert capsys.readouterr().out.split() == [word for word in expected.split() if not word.startswith("<")] != []


@pytest.mark.full
def test_its_example_has_the_system_text_of_training(tiny, tmp_path, monkeypatch):
    trained = tiny.train("data.system=waa", "adapter=none")
    runner.export(trained.path, tmp_path)
    for folder in (trained.final, tmp_path):
        monkeypatch.chdir(folder)
        names = {}
        exec(block(ModelCard.load(folder / "README.md"), "python"), names)
        assert names["tokenizer"].decode(names["ids"]).startswith("<system> waa <eos> <user>")


def test_it_names_no_local_path_and_no_credential(tmp_path):
    config = compose(
        [
            "rl_method=grpo",
            "model.path=/home/ann/base",
            "init_from=/home/ann/sft",
            "model.chat_template=/home/ann/t.jinja",
        ]
    )
    config.rl_method.rewards = ["/home/ann/r.py:good", "judge:/home/ann/judge.yaml", "regex:/a/b"]
    config.data.path, config.data.eval_path = "https://ann:s3cret@example.org/a.jsonl?s3cret", "/home/ann/held.jsonl"
    config.plugins = [{"path": "/home/ann/p.py:Mine", "files": ["~/ann/x"], "api_key": "s3cret"}]
    write_model_card(tmp_path, card_spec(config), CardSubject(RunFolder(tmp_path)))
    text = (tmp_path / "README.md").read_text()
    assert not re.search(r"\bann\b|s3cret", text)
    assert all(part in text for part in ("r.py:good", "judge:judge.yaml", "regex:/a/b", "https://example.org/a.jsonl"))


def test_no_control_character_and_no_password_reaches_it(tiny, tmp_path):
    url, escape = "https://ann:s3/cret@example.org/a?sig=s3cret", "\x1b[2J\x9b\u202e"
    base = shutil.copytree(tiny.model(), tmp_path / f"base{escape}")
    (base / "README.md").write_text(f"---\n{yaml.safe_dump({'license_name': escape, 'license_link': url})}---\n")
    config = tiny.config("train.max_steps=1")
    config.model.path, config.data.path = str(base), str(shutil.copy(tiny.pairs, tmp_path / f"a{escape}.jsonl"))
    (base / "chat_template.jinja").write_text("{% if logo %}{% endif %}" + TEMPLATE)
    config.data.chat_template_kwargs = {"logo": {escape: url}}
    runner.run(config)
    runner.export(config.output_dir, tmp_path / "out")
    for folder in (folder_of(config).final, tmp_path / "out"):
        text = (folder / "README.md").read_text()
        assert text.replace("\n", "").isprintable() and "cret" not in text and r"a\x1b[2J" in text
        assert ModelCard.load(folder / "README.md").data.license_link == "https://example.org/a"
        run_card(folder)
