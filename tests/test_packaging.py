"""Espalier works when it is installed from a wheel or from a git URL, in an environment and a folder of its own."""

import os
import shlex
import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass
from pathlib import Path

import pytest

import runner
from runner.cli.main import main
from runner.core import installation
from tests.support.tiny import column, folder_of

ROOT = Path(__file__).parent.parent


@dataclass
class Environment:
    prefix: Path
    folder: Path  # where the user works

    def run(self, program, *arguments):
        """Run one of the environment's programs without activating it, and return what it printed."""
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command = [self.prefix / "bin" / program, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, cwd=self.folder, env=variables)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


@pytest.fixture(scope="module", params=["wheel", pytest.param("git", marks=pytest.mark.broad)])
def installed(request, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("an environment"), tmp_path_factory.mktemp("work"))
    venv.create(environment.prefix, symlinks=True)
    # The dependencies are borrowed. A path in a .pth file does not bring that folder's editable installs with it.
    (site,) = environment.prefix.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    install = ["-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    if request.param == "git":
        environment.run("python", *install, f"git+{ROOT.as_uri()}")
    else:
        dist = tmp_path_factory.mktemp("dist")
        environment.run("python", "-m", "build", "--wheel", "--no-isolation", "--outdir", dist, ROOT)
        (wheel,) = dist.glob("*.whl")
        environment.run("python", *install, wheel)
        wheel.unlink()  # as after a download
    return environment


@pytest.mark.full
def test_the_package_is_whole(installed):
    (site,) = installed.prefix.glob("lib/*/site-packages")
    where = "import runner_kernels as k, runner.config.composition.compose as c; print(c.CONF); print(k.__file__)"
    assert all(Path(path).is_relative_to(site) for path in installed.run("python", "-c", where).splitlines())
    for name in ("runner/data/demo.jsonl", "runner/py.typed", "runner_kernels/py.typed"):
        assert (site / name).is_file()
    # An __init__.py there would hide every other Hydra plugin.
    assert "__init__.py" not in [file.name for file in (site / "hydra_plugins").glob("*.py")]
    assert (site / f"espalier_runner-{runner.__version__}.dist-info").is_dir()
    assert runner.__version__ in installed.run("espalier", "--version")

    installed.run("espalier", "examples")
    for name in ("quickstart.ipynb", "tools/stock.py"):
        assert (installed.folder / "examples" / name).read_bytes() == (ROOT / "examples" / name).read_bytes()


@pytest.mark.full
def test_the_command_trains_with_a_plugin_from_the_working_directory(installed, tiny):
    (installed.folder / "mine.py").write_text("from runner import Plugin\n\nclass Mine(Plugin):\n    pass\n")
    output = f"output_dir={installed.folder / 'run'}"
    overrides = tiny.overrides("rl_method=kto", "adapter=qlora", output)
    printed = installed.run("espalier", *overrides, "plugins=[mine.Mine]")
    assert "rope, native" in printed.replace("onednn, ", "")  # the kernels' C files came along
    assert len(column(folder_of(tiny.config(*overrides)), "loss")) == 2


@pytest.mark.full
def test_the_command_for_an_extra_works_without_the_source(installed):
    code = "from runner.core.installation import extra_command; print(extra_command('optuna'))"
    python, *arguments = shlex.split(installed.run("python", "-c", code))
    assert Path(python) == installed.prefix / "bin/python"
    printed = installed.run("python", *arguments, "--no-index", "--dry-run")
    assert "already satisfied: hydra-optuna-sweeper" in printed and "Would install" not in printed


def test_a_checkout_installs_an_extra_from_its_own_folder():
    words = shlex.split(installation.extra_command("gguf"))
    assert sys.executable in words and words[-2:] == ["--editable", f"{ROOT}[gguf]"]


def test_setuptools_still_imports_after_a_command_was_made():
    """The compilers of torch and DeepSpeed import it, and looking for pip's module would make that fail."""
    code = "from runner.core.installation import extra_command; extra_command('gguf'); import setuptools"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def test_a_program_of_this_environment_is_found_without_activating_it(monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)
    assert Path(installation.find_program("torchrun")).parent == Path(sys.executable).parent
    assert installation.find_program("no-such-program") is None


def test_copying_the_examples_keeps_edits(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("examples").mkdir()
    Path("examples/dates.py").write_text("mine")
    assert main(["examples"]) == 0
    assert Path("examples/dates.py").read_text() == "mine" and "Kept 1 file" in capsys.readouterr().err
    assert Path("examples/pictures.py").read_bytes() == (ROOT / "examples/pictures.py").read_bytes()
