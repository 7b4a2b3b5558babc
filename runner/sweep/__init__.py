"""Many runs from one command: their grid, and running them here or on SLURM."""
