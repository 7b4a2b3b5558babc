"""The TRL engine, which runs a job on TRL's own trainers. `train.py` is the place to start."""
