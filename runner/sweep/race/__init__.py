"""Races: sweeps that train in rounds, and stop the jobs that fall behind."""
