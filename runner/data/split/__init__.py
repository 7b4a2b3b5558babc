"""Decides which rows are held out for evaluation, so that no held-out row is trained on in another guise.

- prompts.py takes from each example what tells its prompt from others, and gathers that for many rows in a table.
- relations.py finds the rows that are related, and joins them into clusters.
- choice.py picks the clusters to hold out.
- base.py is what cached data (cache/split.py) and streams (streams/split.py) make of that.

Only prompts play a part, since some methods never read the answers. A run is split again whenever it is resumed or
compared, so any change to what these files decide needs a `compat` key that keeps the old rule for stored runs.
"""
