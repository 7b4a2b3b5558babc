import json
import textwrap

import pytest

from runner.check.validate import validate
from runner.config.composition.compose import compose
from runner.config.plugins import Plugins
from runner.core.errors import Refusal, RunFailed
from tests.support.commands import command, summary
from tests.support.tiny import column

HEADER = "from dataclasses import dataclass\nfrom pathlib import Path\nfrom runner import *\n"


def plugin_file(folder, source):
    file = folder / "mine.py"
    file.write_text(HEADER + textwrap.dedent(source))
    return f"{file}:Mine"


def test_trains_with_a_method_that_only_the_example_defines(tiny, example):
    listed = f"plugins=[{{path:{example},every:2}}]"
    run = tiny.train(listed, "rl_method=hinge", "rl_method.margin=0.7", "train.max_steps=8", "train.save_every=8")
    losses = column(run, "loss")
    assert losses[0] == pytest.approx(0.7)  # the policy starts as the reference
    assert losses[-1] < 0.6
    assert (run.path / "journal.txt").read_text().splitlines() == [
        *(f"step {step}: loss {losses[step - 1]:.4f}" for step in (2, 4, 6, 8)),
        *("saved step-8", "saved final", "finished after 8 steps"),
    ]


def test_hooks_run_on_the_trl_engine(tiny, example):
    run = tiny.train(f"plugins=[{{path:{example},every:2}},tests.support.sample_plugins.Trainer]", "engine=trl")
    assert column(run, "loss")[0] == pytest.approx(2.0) and (run.path / "mark2").exists()
    assert (run.path / "journal.txt").read_text().splitlines() == [
        f"step 2: loss {column(run, 'loss')[1]:.4f}",
        *("saved final", "finished after 2 steps"),
    ]


def test_nothing_leaks_into_a_later_run(tiny, example):
    online = ["rl_method=grpo", "rl_method.rewards=[distinct_tokens]", "rl_method.max_completion_length=6"]
    run = tiny.train(f"plugins=[{example}]", *online, "rl_method.num_generations=2", "train.max_steps=1")
    assert 0 < column(run, "rewards/distinct_tokens/mean")[0] <= 1
    with pytest.raises(Refusal, match="distinct_tokens is not built in"):
        tiny.train(*online)
    with pytest.raises(Refusal, match="hinge-out-of-reach"):
        validate(compose([f"plugins=[{example}]", "rl_method=hinge", "rl_method.margin=101"]))
    with pytest.raises(Refusal, match="list that in plugins"):
        compose(["rl_method=hinge"])


def test_an_experiment_file_can_choose_a_plugin_and_its_method(example, tmp_path, capsys):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(
        f"# @package _global_\ndefaults: [override /rl_method: hinge]\nplugins: [{example}]\nrl_method: {{margin: 3}}"
    )
    status, out, _ = command(capsys, "--config-dir", tmp_path, "experiment=mine", "--cfg", "job")
    assert status == 0 and "name: hinge" in out and "margin: 3.0" in out


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["plugins=[espalier_exampel.Example]"], "No module named 'espalier_exampel'.*installed"),
        (["plugins=[espalier_example.Exampel]"], "Did you mean Example"),
        (["plugins=[espalier_example.Hinge]"], "not a subclass of runner.Plugin"),
        (["plugins=espalier_example.Example"], "is a list"),
        (["plugins=[{every:1}]"], "path:module.Class"),
        (["plugins=[{path:EXAMPLE,evry:1}]"], "Did you mean plugins.0.every"),
        (["plugins=[{path:EXAMPLE,every:often}]"], "plugins.0.every must be of type int"),
        (["plugins=[{path:EXAMPLE,every:0}]"], "plugins.0.every is 0"),
        (["plugins=[EXAMPLE]", "rl_method=hinge", "rl_method.margn=1"], "Did you mean rl_method.margin"),
        (["plugins=[EXAMPLE]", "rl_method=hinge", "rl_method.margin=-1"], "out-of-range"),
        (["plugins=[EXAMPLE]", "rl_method=hinge", "engine=trl"], "no trainer for rl_method=hinge"),
    ],
)
def test_refusals(example, overrides, message):
    with pytest.raises(Refusal, match=message):
        validate(compose([text.replace("EXAMPLE", example) for text in overrides]))


def test_a_method_cannot_replace_a_built_in_one(tmp_path):
    path = plugin_file(
        tmp_path,
        """
        class Other(DPO): ...
        class Mine(Plugin):
            def methods(self): return [Other]
        """,
    )
    with pytest.raises(Refusal, match="needs a `name` of its own"):
        compose([f"plugins=['{path}']"])


def test_an_error_in_a_hook_names_the_plugin(tiny, tmp_path):
    path = plugin_file(tmp_path, "class Mine(Plugin):\n    def step_finished(self, line): line['nothing']")
    with pytest.raises(RunFailed, match="Mine raised KeyError in step_finished"):
        tiny.train(f"plugins=['{path}']")


SCALING = """
    @dataclass
    class Mine(Plugin):
        factor: float = 1.0
        def model_loaded(self, model):
            model.model.norm.weight.data *= self.factor
"""


def test_a_changed_model_gets_its_own_reference(tiny, tmp_path):
    path = plugin_file(tmp_path, SCALING)
    for factor in (1.5, 3):
        run = tiny.train(f"plugins=[{{path:'{path}',factor:{factor}}}]", "train.max_steps=1")
        assert column(run, "loss") == pytest.approx([0.693147], abs=1e-4)
    before = json.dumps(Plugins(run.read_config().plugins).identity())
    plugin_file(tmp_path, SCALING.replace("*=", "/="))
    assert json.dumps(Plugins(run.read_config().plugins).identity()) != before


def test_opening_a_run_imports_none_of_its_code(tiny, tmp_path, capsys):
    mark = tmp_path / "imported"
    path = plugin_file(
        tmp_path,
        f"""
        Path({str(mark)!r}).touch()
        def short(completion_ids): return [-len(ids) for ids in completion_ids]
        @dataclass
        class Renamed(GRPO):
            name: str = "renamed"
            extra: int = 1
        class Mine(Plugin):
            def methods(self): return [Renamed]
        """,
    )
    run = tiny.train(
        *(f"plugins=['{path}']", "rl_method=renamed", f"rl_method.rewards=['{path.replace('Mine', 'short')}']"),
        *("rl_method.max_completion_length=4", "rl_method.num_generations=2", "data.eval_fraction=0.2"),
    )
    mark.unlink()
    with (tmp_path / "mine.py").open("a") as file:  # so that it would be run again
        file.write("\n")

    assert command(capsys, "generate", run.path, "waa", "--max-new-tokens=2")[0] == 0
    assert command(capsys, "export", run.path, tmp_path / "out")[0] == 0
    assert "--trust-code" in command(capsys, "compare", run.path)[1]
    assert summary(run.path)[run.path.name]["method"] == "renamed" and not summary(run.path)[run.path.name]["reward"]
    tiny.train(f"init_from={run.path}", "train.max_steps=1")
    assert not mark.exists()

    command(capsys, "compare", run.path, "--trust-code")
    assert mark.exists() and -4 <= float(summary(run.path)[run.path.name]["reward"]) <= -1


def test_a_plugins_method_runs_on_trl_with_the_trainer_class_that_the_refusal_advises(tiny, tmp_path):
    source = """
        from trl import DPOTrainer

        @dataclass
        class Twin(DPO):
            name: str = "twin"

        class Mine(Plugin):
            def methods(self):
                return [Twin]

        class Trainer(DPOTrainer):
            pass
    """
    twin = [f"plugins=['{plugin_file(tmp_path, source)}']", "rl_method=twin", "engine=trl"]
    with pytest.raises(Refusal, match=r"engine\.trainer_cls=FILE"):
        tiny.train(*twin)
    run = tiny.train(*twin, f"engine.trainer_cls='{tmp_path}/mine.py:Trainer'")
    assert column(run, "loss") == pytest.approx(column(tiny.train(), "loss"), rel=1e-3)
