"""Signs that a run has wrecked its model, whatever the measure says."""

from collections.abc import Sequence

from runner.use.compare.scores import ModelScores

COLLAPSE = 1.0  # nats a token: the chosen answers' perplexity has grown 2.7 times
DEGENERATE_RISE = 0.5  # in the share of answers
SURE = -1.0  # log-prob a token
PROBE_PROMPTS = 8
LOOP_TOKENS = 12  # a shorter answer may repeat itself with good reason


def is_degenerate(ids: Sequence[int], text: str, logps: Sequence[float]) -> bool:
    """Empty, or a loop: fewer than half of its runs of four tokens are new.

    Greedy decoding gets such answers from any model that is unsure, so only those count that the model is sure of.
    """
    if sum(logps) < SURE * len(logps):
        return False
    runs = list(zip(ids, ids[1:], ids[2:], ids[3:], strict=False))
    return not text.strip() or (len(ids) >= LOOP_TOKENS and 2 * len(set(runs)) < len(runs))


def damage(trained: ModelScores, start: ModelScores, keys: Sequence[str], *, imitates: bool) -> str | None:
    """A run that learns from its own answers, and does not imitate given ones, may well leave their wording."""
    sides = [side for key in keys for side in trained.rows[key].sides if side.good]
    fall = sum(side.start_logp - side.logp for side in sides) / max(sum(side.tokens for side in sides), 1)
    if imitates and fall > COLLAPSE:
        return f"the chosen answers' log-likelihood fell by {fall:.1f} a token"
    now, before = trained.degenerate, start.degenerate
    if now is not None and before is not None and now - before >= DEGENERATE_RISE:
        return f"{now:.0%} of its answers are empty or loop, against {before:.0%} at the start"
    return None
