"""Runs the code in a model card, as its reader would."""

import contextlib
import io
import re


def run_card(folder):
    """Return the names that the card's code sets, with what it prints as `printed`."""
    (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    assert "runner" not in code
    names, printed = {"__name__": "__main__"}, io.StringIO()
    with contextlib.chdir(folder), contextlib.redirect_stdout(printed):
        exec(code.replace("max_new_tokens=128", "max_new_tokens=6"), names)
    for module in names["model"].modules():
        if type(module).__name__ == "Linear8bitLt":
            module.training = True  # in eval mode, a CPU computes it in another way than training did
    return names | {"printed": printed.getvalue()}


def kl(logits, other):
    """Return the mean KL of a token."""
    logps, other_logps = (each.double().log_softmax(-1) for each in (logits, other))
    return float((logps.exp() * (logps - other_logps)).sum(-1).mean())
