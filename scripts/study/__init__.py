"""The tasks of scripts/study_race.py, and the tiny model that they start from."""
