"""Times what a sweep costs beside its training: checking the jobs, starting each, and running two at a time.

    python scripts/bench_sweep.py [--baseline CHECKOUT]

`--baseline` also times a job's start in another checkout. Run it on an idle machine.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from tests.support.tiny import Tiny  # noqa: E402

CHECKED = "Sweep folder:"


def timed_lines(checkout: Path, overrides: list[str], until: str | None = None) -> list[tuple[float, str]]:
    """Return what a sweep prints, with the seconds since its command. The last is its end, or the line `until`."""
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    environment |= {"PYTHONPATH": f"{checkout}:{checkout / 'kernels'}", "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "runner", "-m", *overrides, f"output_dir={folder}"]
        lines = []
        started = time.monotonic()
        with subprocess.Popen(command, cwd=checkout, env=environment, stdout=subprocess.PIPE, text=True) as process:
            for line in process.stdout or ():
                lines.append((time.monotonic() - started, line))
                if until and line.startswith(until):
                    process.kill()
                    return lines
    if process.returncode:
        raise SystemExit("".join(line for _, line in lines))
    return [*lines, (time.monotonic() - started, "")]


def between_jobs(checkout: Path, overrides: list[str]) -> float:
    """Return the mean seconds from one job's last step to the next one's first."""
    lines = timed_lines(checkout, [*overrides, "train.seed=1,2,3", "train.max_steps=2"])
    firsts = [seconds for seconds, line in lines if line.startswith("step 1/2")]
    lasts = [seconds for seconds, line in lines if line.startswith("step 2/2")]
    return fmean(first - last for first, last in zip(firsts[1:], lasts, strict=False))


def main() -> None:
    """Run the sweeps, and print their times."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, metavar="CHECKOUT")
    parser.add_argument("--steps", type=int, default=800, help="of each of the four tiny jobs")
    options = parser.parse_args()
    grid = ["hardware=cpu", "rl_method=dpo,ipo,orpo,simpo,kto", "train.lr=1e-5,3e-5,1e-4,3e-4,1e-3"]
    for axis in ("train.seed=1,2,3,4", "adapter.r=4,8,16,32"):
        seconds, _ = timed_lines(ROOT, [*grid, axis], CHECKED)[-1]
        print(f"Checking 100 jobs on SmolLM2-135M, with {axis}: {seconds:.1f} s")

    with tempfile.TemporaryDirectory() as folder:
        replaced = ("output_dir=", "train.max_steps=")
        tiny = [text for text in Tiny(Path(folder)).overrides("rl_method=simpo") if not text.startswith(replaced)]
        now = between_jobs(ROOT, [*tiny, "sweep_parallel=1"])
        print(f"Between two jobs: {now:.2f} s")
        if options.baseline:
            before = between_jobs(options.baseline.resolve(), tiny)
            print(f"Between two jobs of the baseline: {before:.2f} s, of which that is {now / before:.0%}")
        four = [*tiny, "train.seed=1,2,3,4", f"train.max_steps={options.steps}"]
        one, two = (timed_lines(ROOT, [*four, f"sweep_parallel={count}"])[-1][0] for count in (1, 2))
        print(
            f"Four tiny jobs, from command to end: {one:.1f} s alone, {two:.1f} s two at a time, {one / two:.2f} times"
        )


if __name__ == "__main__":
    main()
