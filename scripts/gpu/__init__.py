"""The checks that scripts/check_gpu.py runs."""
