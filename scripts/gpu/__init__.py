"""The checks that scripts/check_gpu.py runs.

A check passes under these conditions:

- Kernels, attention and experts agree with plain PyTorch.
- A 16-bit run's losses are within 5% of fp32 on the CPU, or its error is within twice that of 16 bits on the CPU.
- A run that resumes, or recovers from an out-of-memory error, equals an uninterrupted one.
- `generate`, `export`, quantized loading and images agree with plain transformers.
- The memory estimate of a layer is 0.9 to 1.3 times the allocated memory.
- `plan`'s peak memory is 0.85 to 1.35 times the measured peak.
- The losses of a timed run agree with those of `engine=trl`, except for GRPO.
- The time of a kernel launch is within a factor of 4 of what `plan` assumes.
- A vLLM server's log-probabilities follow the policy's.
"""
