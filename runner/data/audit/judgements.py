"""Compares the judged answers to each prompt: which judgements contradict each other, and which answer is longer.

A label or a score holds for its answer in whichever row that stands. A pair or a ranking only orders its own row.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from runner.data.audit.arrays import first_of_equals, recurs, run_starts
from runner.data.audit.evidence import SCALE, EvidenceTable, Scale
from runner.data.similarity.minhash import combine_hashes

# An answer is compared with this many that follow it in its list, so that the work on a huge list stays linear.
_MAX_RIVALS = 64


@dataclass(frozen=True)
class Answers:
    """A table of judged answers, as one array for each field."""

    row: np.ndarray
    position: np.ndarray  # among the answers of its row
    key: np.ndarray  # equal for the same answer to the same prompt
    score: np.ndarray
    length: np.ndarray  # in characters
    scale: np.ndarray  # a `Scale`
    pool: np.ndarray  # equal for the answers whose scores have the same unit
    contest: np.ndarray  # equal for the answers that compete: those of one pool and prompt

    @classmethod
    def read(cls, evidence: EvidenceTable, prompts: np.ndarray) -> "Answers":
        """Return every judged answer, in the order of the rows. `prompts` has the hash of each row's prompt."""
        rows, cells = evidence.judged_answers()
        scale = evidence.column(SCALE)[rows].astype(np.int8)
        # Labels mean the same everywhere, but one source's 3 of 5 is not another's 3 of 100.
        pool = np.zeros(len(rows), np.int64)
        pool[scale == Scale.SCORE] = 1 + evidence.source_of(rows[scale == Scale.SCORE])
        pool[scale == Scale.ORDER] = -1 - rows[scale == Scale.ORDER]
        position = (np.arange(len(rows)) - np.searchsorted(rows, rows)).astype(np.int32)
        key = combine_hashes(prompts[rows], cells["key"])
        contest = combine_hashes(prompts[rows], pool)
        return cls(rows, position, key, cells["score"].copy(), cells["length"].copy(), scale, pool, contest)

    def where(self, mask: np.ndarray) -> "Answers":
        """Return the answers that a mask selects."""
        if mask.all():
            return self
        return Answers(**{name: column[mask] for name, column in vars(self).items()})

    def pairs(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the indices of the better and of the worse answer in the pairs that do not tie, a batch at a time."""
        order = np.argsort(self.contest, kind="stable")
        contest = self.contest[order]
        for distance in range(1, _MAX_RIVALS + 1):
            starts = np.flatnonzero(contest[:-distance] == contest[distance:])
            if not len(starts):
                return
            first = order[starts]
            second = order[starts + distance]
            is_pair = (self.score[first] != self.score[second]) & (self.key[first] != self.key[second])
            first = first[is_pair]
            second = second[is_pair]
            first_wins = self.score[first] > self.score[second]
            yield np.where(first_wins, first, second), np.where(first_wins, second, first)


@dataclass(frozen=True)
class Contrast:
    """Good and bad answers, as indices of a table. Each prompt gives at most one of either, so prompts are independent.

    If they are paired, `good[i]` and `bad[i]` answer the same prompt.
    """

    good: np.ndarray
    bad: np.ndarray
    is_paired: bool


@dataclass(frozen=True)
class LengthBias:
    """How often the better answer of a pair is the longer or the shorter one."""

    is_paired: bool  # otherwise every good answer is set against every bad one, although their prompts differ
    prompts: int
    pairs: int
    longer: int
    shorter: int


def contradictions(answers: Answers, scale: Scale) -> np.ndarray:
    """Return (case, row) for the rows that give one answer to one prompt different labels, or different scores."""
    answers = answers.where(answers.scale == scale)
    return _cases_of_disagreement(combine_hashes(answers.key, answers.pool), answers.score, answers.row)


def reversed_pairs(answers: Answers) -> np.ndarray:
    """Return (case, row) for the pairs and rankings that put the same two answers in opposite orders."""
    answers = answers.where(answers.scale == Scale.ORDER)
    answers = answers.where(recurs(answers.key))

    batches = list(answers.pairs())
    if not batches:
        return np.empty((0, 2), np.int64)
    better, worse = np.concatenate(batches, axis=1)
    winner = answers.key[better]
    loser = answers.key[worse]
    pair = combine_hashes(np.minimum(winner, loser), np.maximum(winner, loser))
    return _cases_of_disagreement(pair, winner, answers.row[better])


def _cases_of_disagreement(subjects: np.ndarray, verdicts: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return (case, row) for each row on a subject that has several verdicts. Cases are numbered by first row."""
    order = np.argsort(rows, kind="stable")
    verdicts = verdicts[order]
    firsts = first_of_equals(subjects[order])
    is_disputed = np.isin(firsts, firsts[verdicts != verdicts[firsts]])
    return np.unique(np.column_stack([firsts, rows[order]])[is_disputed], axis=0)


def contrasts(answers: Answers, prompts: np.ndarray) -> tuple[Contrast, Contrast]:
    """Return the best and worst answer of each prompt that has both, and then one answer of each other prompt.

    The latter is good if its score is above the mean of its pool. `prompts` has the hash of each row's prompt.
    """
    order = np.lexsort((answers.score, answers.contest))
    starts = run_starts(answers.contest[order])
    worst = order[starts]
    best = order[np.append(starts, len(order))[1:] - 1]
    is_tied = answers.score[best] == answers.score[worst]

    paired = np.flatnonzero(~is_tied & (answers.key[best] != answers.key[worst]))
    _, one_per_prompt = np.unique(prompts[answers.row[best[paired]]], return_index=True)
    paired = paired[one_per_prompt]

    lone = best[is_tied & (answers.scale[best] != Scale.ORDER)]
    _, pools = np.unique(answers.pool[lone], return_inverse=True)
    means = (np.bincount(pools, answers.score[lone]) / np.bincount(pools))[pools]
    is_judged = ~np.isclose(answers.score[lone], means, rtol=1e-9, atol=0)
    is_good = answers.score[lone] > means
    return (
        Contrast(best[paired], worst[paired], is_paired=True),
        Contrast(lone[is_judged & is_good], lone[is_judged & ~is_good], is_paired=False),
    )


def length_bias_in_pairs(answers: Answers, paired: Contrast) -> tuple[LengthBias, np.ndarray]:
    """Compare the lengths in every pair of answers to a prompt. Also return the rows of longer, better answers."""
    pairs = longer = shorter = 0
    wins_by_length = np.zeros(len(answers.row), bool)
    for better, worse in answers.pairs():
        difference = answers.length[better] - answers.length[worse]
        pairs += len(difference)
        longer += int((difference > 0).sum())
        shorter += int((difference < 0).sum())
        wins_by_length[better[difference > 0]] = True
    return LengthBias(True, len(paired.good), pairs, longer, shorter), np.unique(answers.row[wins_by_length])


def length_bias_across_prompts(answers: Answers, lone: Contrast) -> tuple[LengthBias, np.ndarray]:
    """Compare the length of each good answer with each bad one. Also return the rows of those longer than most."""
    good = answers.length[lone.good]
    bad = np.sort(answers.length[lone.bad])
    longer = np.searchsorted(bad, good, side="left")
    shorter = len(bad) - np.searchsorted(bad, good, side="right")
    bias = LengthBias(False, len(good) + len(bad), len(good) * len(bad), int(longer.sum()), int(shorter.sum()))
    return bias, np.unique(answers.row[lone.good[2 * longer > len(bad)]])
