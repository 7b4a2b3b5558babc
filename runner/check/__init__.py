"""Whether a run can work, before any weights load: rules, the memory estimate and preflight."""
