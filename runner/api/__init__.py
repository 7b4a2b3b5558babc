"""The verbs as functions. They raise `Refusal` for what cannot work, and `RunFailed` for what did not."""
