"""Frozen descriptions of a resolved run, one for each component that needs one."""
