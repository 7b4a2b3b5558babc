"""Holds the reward that TRL's scripts know by name and build with fixed arguments, so that a run can import it."""

from trl.rewards import get_soft_overlong_punishment

soft_overlong_punishment = get_soft_overlong_punishment(max_completion_len=1280, soft_punish_cache=256)
