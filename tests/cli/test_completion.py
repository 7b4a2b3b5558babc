"""Tab completion: what is offered, and that a real shell completes with it."""

import os
import pty
import re
import select
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from runner.cli.completion import candidates


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("espalier rl_m", ["rl_method.", "rl_method="]),
        ("espalier adapter=l", ["adapter=lora", "adapter=lora8bit"]),
        ("python -m runner plan train.batch_", ["train.batch_size=", "train.batch_tokens="]),
        ("espalier -m rl_method=dpo,k", ["rl_method=dpo,kto"]),
        ("espalier rl_method=simpo rl_method.g", ["rl_method.gamma="]),
        ("espalier rl_method.g", []),
        ("espalier hardware.strategy=f", ["hardware.strategy=fsdp"]),
        ("espalier hydra/launcher=submitit_s", ["hydra/launcher=submitit_slurm"]),
        ("espalier -m hydra/launcher=submitit_slurm hydra.launcher.par", ["hydra.launcher.partition="]),
        ("espalier +experiment=gr", ["+experiment=grpo-demo"]),
        ("espalier -cd conf hardware=l", ["hardware=lab"]),
        ("espalier -cp conf -cn ", ["mine"]),
        ("espalier -cp conf -cn mine vars.", ["vars.root="]),
        ("espalier data.path=conf/h", ["data.path=conf/hardware/"]),
        ("espalier com", ["compare"]),
        ("espalier export a b --fo", ["--format"]),
        ("espalier --cfg h", ["hydra"]),
        ("espalier -cd absent 'a", []),
    ],
)
def test_candidates(tmp_path, monkeypatch, line, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "conf/hardware").mkdir(parents=True)
    (tmp_path / "conf/hardware/lab.yaml").write_text("processes: 2\n")
    (tmp_path / "conf/mine.yaml").write_text("vars: {root: /data}\n")
    assert candidates(line) == expected


def test_completion_imports_no_torch_and_runs_no_plugin(tmp_path):
    (tmp_path / "mine.yaml").write_text("plugins: [loud.py:Loud]\n")
    (tmp_path / "loud.py").write_text("import torch\n")
    script = "import sys; from runner.cli.main import main; main(['-sc', 'query=bash']); print('torch' in sys.modules)"
    variables = os.environ | {"COMP_LINE": "espalier mine.yaml rl_method.be"}
    done = subprocess.run([sys.executable, "-c", script], env=variables, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["rl_method.beta=", "False"], done.stderr


def read_until(terminal, pattern):
    """Read what the shell writes until it matches the pattern, and return the match."""
    seen = ""
    deadline = time.monotonic() + 40
    while not (match := re.search(pattern, seen, re.DOTALL)):
        assert time.monotonic() < deadline, seen
        if select.select([terminal], [], [], 1)[0]:
            seen += os.read(terminal, 4096).decode()
    return match


@pytest.mark.full
def test_bash_completes_both_ways_to_start_the_program(tmp_path):
    """The keys are typed into an interactive bash, and Ctrl-T prints and clears the line that Tab has made of them."""
    program = tmp_path / "espalier"
    program.write_text(f"#!{sys.executable}\nfrom runner.cli.entry import start_as_script\nstart_as_script()\n")
    program.chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    terminal, device = pty.openpty()
    shell = subprocess.Popen(
        [shutil.which("bash"), "--norc", "-i"],
        stdin=device,
        stdout=device,
        stderr=device,
        cwd=tmp_path,
        env=os.environ
        | {"PATH": path, "PS1": "PROMPT", "TERM": "xterm", "HISTFILE": os.devnull, "INPUTRC": os.devnull},
        start_new_session=True,
    )

    def enter(line):
        os.write(terminal, f"{line}\n".encode())
        read_until(terminal, r"\n.*PROMPT")

    def completed(keys):
        os.write(terminal, f"{keys}\t\x14".encode())
        return read_until(terminal, "<<(.*)>>.*PROMPT")[1]

    try:
        read_until(terminal, "PROMPT")
        enter("""show() { printf '<%s>\\n' "<$READLINE_LINE>"; READLINE_LINE=; }; bind -x '"\\C-t": show'""")
        enter("earlier() { COMPREPLY=(theirs); }; complete -F earlier python")
        enter('eval "$(espalier -sc install=bash)"')
        assert completed("espalier adapter=ql") == "espalier adapter=qlora "
        assert completed("python -m runner plan train.max_st") == "python -m runner plan train.max_steps="
        assert completed("python th") == "python theirs "
        enter('eval "$(espalier -sc uninstall=bash)"')
        assert completed("espalier adapter=ql") == "espalier adapter=ql"
        assert completed("python -m runner th") == "python -m runner theirs "
    finally:
        shell.kill()
        shell.wait()
        os.close(terminal)
        os.close(device)
