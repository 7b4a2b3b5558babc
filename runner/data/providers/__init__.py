"""Turns the chat formats that model providers document into OpenAI's chat format, which `layouts/` reads.

`rows.py` takes a row's request and response apart into ordinary columns, before its layout is detected. `turns.py`
converts the turns themselves, in whichever column they stand, and `tools.py` the definitions of tools.
"""
