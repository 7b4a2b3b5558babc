"""One run's processes: torchrun, SLURM tasks and their failures."""
