import sys

from runner.core.machine import Machine

GRPO = ["rl_method=grpo", "rl_method.rewards=[length:8]"]
VLLM = [*GRPO, "rollout.backend=vllm"]
RUNNING = [*VLLM, "rollout.url=http://127.0.0.1:8000"]
STARTED = [*VLLM, "rollout.gpus=2", "hardware=8xa100", f"rollout.command='{sys.executable}'"]

CASES = {
    "rollout-no-effect": ([*GRPO, "rollout.retries=1"], [*RUNNING, "rollout.retries=1"]),
    "rollout-server": (
        STARTED,
        [*STARTED, "hardware.processes=6"],
        {"machine": Machine(("A100",) * 8, 80, cpus=128, memory_gib=1024)},
    ),
    "rollout-weights": ([*RUNNING, "adapter=dora"], [*RUNNING, "adapter=qlora"]),
}
