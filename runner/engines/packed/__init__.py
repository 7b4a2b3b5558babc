"""The packed engine, which lays a step's rows out as trees without padding. `loop.py` is the place to start.

Besides sharing prompts, it leaves out work that cannot affect the loss:

- The output head and most of the last layer run only where a scored token is predicted (scoring/last_layer.py).
- Tokens that lead to no scored token, such as a completion's last, are not computed (core/pack_parts.py).
- KTO's mismatched completions have no backward pass (scoring/detached.py).
- The backward pass ends at the lowest layer that is trained, also under gradient checkpointing.

Each term of the loss is divided by its count over the whole step, so packs and processes do not change the result.
The next step's packs are built while the current step runs.
"""
