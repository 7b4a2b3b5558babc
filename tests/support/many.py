"""Several runs under one real torchrun, because starting it costs more than the runs do."""

import subprocess
import sys
from pathlib import Path

from runner.check.resolve import resolve
from runner.launch.torchrun import worker_command, worker_environment
from runner.launch.worker import run_worker
from runner.runs.folder import RunFolder
from runner.specs.from_config import hardware_spec


def run_together(configs):
    """All must have the same number of processes. Returns their run folders."""
    folders = []
    for config in configs:
        config = resolve(config, launching=True).config
        folders.append(RunFolder(Path(config.output_dir)))
        folders[-1].path.mkdir(parents=True, exist_ok=True)
        folders[-1].write_config(config)
    command = worker_command(hardware_spec(config), folders[0])
    command = [*command[: command.index("runner.launch.worker")], __name__, *(str(folder.path) for folder in folders)]
    done = subprocess.run(
        command, env=worker_environment(hardware_spec(config)), capture_output=True, text=True, timeout=500
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return folders


if __name__ == "__main__":
    import torch.distributed as dist

    dist.init_process_group("gloo")
    for path in sys.argv[1:]:
        run_worker(RunFolder(Path(path)), dist.get_rank())
    dist.destroy_process_group()
