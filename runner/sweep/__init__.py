"""Many runs from one command: grids, searches and races, on this machine or on SLURM."""
