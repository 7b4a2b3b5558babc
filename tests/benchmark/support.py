"""Made-up figures in the form that `time_engines` returns."""

SIDE = {
    "median_seconds": 2.0,
    "command_seconds": 20.0,
    "tokens_per_step": 1000,
    "peak_memory_mib": 2000.0,
    "step_ratios": [2.0, 4.0],
}
TIMES = {
    "packed": SIDE | {"ratio": 3.0},
    "without_cpu_kernels": SIDE | {"ratio": 1.5},
    "trl": SIDE,
    "ratio": 3.0,
    "trl_micro_batch": 1,
    "largest_loss_difference": 1e-6,
    "matmul_rates": [{"BLAS": 1e11}],
    "hardware": "CPU only",
}
