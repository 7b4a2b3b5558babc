from runner.core.machine import Machine

CASES = {
    "sweep-metric-without-sweep": (["sweep_metric=eval/loss"], ["sweep_metric=null"]),
    "sweep-key-without-sweep": (["sweep_parallel=2"], ["sweep_parallel=auto"]),
    "race-budget": (["race.budget=120"], ["race.budget=null"]),
    "node-smaller": (
        ["hardware=cpu", "hardware.cpus=4", "hardware.host_memory_gib=18"],
        ["hardware=cpu", "hardware.cpus=4", "hardware.host_memory_gib=16"],
        {"machine": Machine(cpus=4, memory_gib=15.5)},
    ),
}
