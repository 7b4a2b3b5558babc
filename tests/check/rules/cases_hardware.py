from runner.core.machine import Machine

EIGHT_A100 = Machine(gpus=("NVIDIA A100-SXM4-80GB",) * 8, gpu_memory_gib=80, cpus=96, memory_gib=1024)
V100_AND_A100 = Machine(
    gpus=("NVIDIA A100-SXM4-80GB", "Tesla V100-SXM2-16GB"),
    cpus=96,
    memory_gib=1024,
    gpu_capabilities=((8, 0), (7, 0)),
    torch_architectures=("sm_75", "sm_80", "sm_120", "compute_120"),
)

CASES = {
    "unknown-gpu": (["hardware.gpu=Z9"], ["hardware.gpu=Z9", "hardware.memory_gib=40"]),
    "gpu-without-kernels": (
        ["hardware=1xa100", "hardware.processes=2"],
        ["hardware=1xa100"],
        {"machine": V100_AND_A100},
    ),
    "dtype-unsupported": (["hardware=cpu", "hardware.dtype=bf16"], ["hardware=1xa100", "hardware.dtype=bf16"]),
    "sharding-one-process": (["hardware=cpu", "hardware.strategy=fsdp"], ["hardware=2xcpu", "hardware.strategy=fsdp"]),
    "gpu-on-cpu": (["hardware=cpu", "hardware.gpu=A100"], ["hardware=1x4090", "hardware.gpu=A100"]),
    "hardware-missing": (["hardware=8xh100"], ["hardware=8xa100"], {"machine": EIGHT_A100}),
}
