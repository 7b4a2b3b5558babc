"""Tells from a column's name and values whether it judges the answer.

A few names are plain enough for the column to be read with no setting. Many more only suggest feedback. Such a column
is never read unasked, but unused_feedback.py stops a run that would overlook it.
"""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from runner.data.layouts.columns import RoleMap
from runner.data.layouts.judgement import (
    THUMBS,
    VERDICTS,
    as_boolean,
    as_label,
    as_score,
    class_name_or_value,
    is_unjudged,
    judgement_text,
)


def _words(text: str) -> frozenset[str]:
    """Return the set of a text's words."""
    return frozenset(text.split())


# In a list of answers, scores say more than ranks or labels do.
ROLES_BY_DETAIL = ("score", "rank", "label")

# The names that are read with no setting, if the values fit. A name of an earlier set wins over those of a later one.
_READ_NAMES = {
    "label": (
        _words("label kto_tag"),
        _words(
            "feedback user_feedback thumb thumbs thumbs_up thumb_up thumbsup like liked vote reaction "
            "is_good desirable is_desirable rating user_rating"
        ),
    ),
    "score": (
        _words("score"),
        _words("overall_score overall_rating"),
        _words("reward rating user_rating stars feedback user_feedback"),
    ),
    "rank": (_words("rank"),),
}
# These hold labels only if they hold words. A rating of 1 may be the lowest of five.
_RATING_NAMES = _words("rating user_rating")
# These judge a whole episode, and not only its last answer.
_OUTCOME_WORDS = _words("reward return success successful succeeded resolved solved passed outcome")

# These suggest feedback wherever they stand in a name, as in `rating_fluency`.
_SCORE_WORDS = _words("score scores rating ratings reward rewards feedback thumbs stars helpfulness correctness csat")
_LABEL_WORDS = _words("feedback thumb thumbs thumbsup rating reaction verdict")
# These do so only at a name's end: `is_correct` does, and `correct_answer` does not.
_SCORE_ENDS = _words(
    "quality grade coherence honesty truthfulness faithfulness satisfaction upvotes likes votes vote overall advantage "
    "accuracy acc nps points eval evaluation review helpful usefulness fluency harmlessness"
)
_LABEL_ENDS = _words(
    "label like liked vote upvote upvoted good helpful useful correct correctness success successful succeeded "
    "resolved solved passed pass accepted approved desirable preferred satisfied valid verified ok outcome judgement "
    "judgment quality grade score reward safe harmless accurate factual grounded faithful best "
    "selected won keep accuracy acc"
)
_RANK_ENDS = _words("rank ranks ranking")
# With one of these, true means a bad answer.
_COMPLAINT_ENDS = _words(
    "down thumbsdown dislike disliked downvote downvoted flagged reported bad incorrect wrong unhelpful failed "
    "hallucinated hallucination unsafe inaccurate toxic"
)
# These often hold a task's own result, so only a word such as "failed" counts in them, and "no" or 0 does not.
_STATUS_ENDS = _words("status result review evaluation eval decision judge annotation assessment preference check")
# In these, any short word is taken for a judgement.
_JUDGEMENT_ENDS = _words("feedback thumb thumbs rating reaction vote")
# With one of these in its name, a higher score marks a worse answer, so it is offered as a rank.
_FAULT_WORDS = _words("hallucination error errors harm harmfulness hate violation penalty")
# These add nothing to the words before them, as in `feedback.value`.
_NEUTRAL_ENDS = _words("value type kind mean avg average")
# With one of these, a name is about something other than the answer, or is bookkeeping about the feedback.
_OTHER_SUBJECTS = _words(
    "prompt question instruction input query problem difficulty complexity toxicity sentiment class gold truth "
    "lang language retrieval retrieved retriever search similarity relevance bm25 confidence context contexts ctxs "
    "doc docs document documents passage passages sources citations product movie credit chosen rejected "
    "id ids uuid index count num n at time timestamp date version scale max min threshold std tokens length "
    "enabled requested fn function config"
)
# These judge the answer, although they have such a word in them.
_MEASURES_OF_AN_ANSWER = re.compile(r"instruction[_ ]?following|(answer|response)[_ ]?relevanc[ey]", re.IGNORECASE)
# These say that an answer is bad, but are steps of a scale and not one of two labels.
_LOW_GRADES = _words("low very_low very_poor very_bad terrible awful worst")
# These mark a bad answer in a column of any name, as a thumb down does.
_DISLIKES = _words("dislike disliked unhelpful not_helpful undesirable") | {word for word in THUMBS if not THUMBS[word]}
_NAME_WORD = re.compile(r"[A-Z]?[a-z][a-z0-9]*|[A-Z]+")
# A number under such a key is a category's, as in UltraFeedback's `helpfulness.Type`.
_KIND_OF_RATING = re.compile(r"\.(type|kind)(\.\d+)?$", re.IGNORECASE)
_MAX_LABEL_WORDS = 2
_MAX_LABEL_LENGTH = 24  # characters


def find_feedback(samples: Mapping[str, Sequence[Any]], mapped: RoleMap, roles: Sequence[str]) -> list[tuple[str, str]]:
    """Return (role, name) for the column that is read as feedback with no setting, or for each of several that tie.

    `samples` has some values of each column, by its normalized name. The first of `roles` that has a column wins.
    """
    read_as = {name: _role_by_values(name, values) for name, values in samples.items()}
    for role in roles:
        if role in mapped:
            continue
        for names in _READ_NAMES[role]:
            if fitting := [(role, name) for name in samples if name in names and read_as[name] == role]:
                return fitting
    return []


def find_named_label(samples: Mapping[str, Sequence[Any]], label_values: Sequence[str]) -> list[tuple[str, str]]:
    """Return ("label", name) for each column whose name suggests feedback and which holds `data.label_values`."""
    named = set(map(judgement_text, label_values))
    fitting = []
    for name in filter(roles_by_name, samples):
        if any(judgement_text(class_name_or_value(cell, label_values)) in named for cell in samples[name]):
            fitting.append(("label", name))
    return fitting


def is_read_by_name(name: str) -> bool:
    """True if a column of this normalized name is read as feedback with no setting, provided that its values fit."""
    return bool(_read_roles(name))


def _read_roles(name: str) -> list[str]:
    """Return the roles in which a column of this normalized name may be read with no setting."""
    return [role for role, sets in _READ_NAMES.items() if any(name in names for names in sets)]


def _role_by_values(name: str, values: Sequence[Any]) -> str | None:
    """Return the feedback role that both a column's name and most of its values fit, or None."""
    roles = _read_roles(name)
    if not roles:
        return None
    given = [value for value in values if not is_unjudged(value)]
    numbers = [number for number in map(as_score, given) if number is not None]
    if 2 * len(numbers) > len(given):
        # Among -1, 0 and 1, the 0 is no thumb down.
        is_binary = set(numbers) <= {0, 1} or set(numbers) <= {-1, 1}
        if is_binary and "label" in roles and name not in _RATING_NAMES:
            return "label"
        return next((role for role in roles if role != "label"), None)

    labels = [value for value in given if as_label(value) is not None]
    if 2 * len(labels) > len(given) and "label" in roles:
        return "label"
    return None


@lru_cache(maxsize=4096)
def _name_words(path: str) -> tuple[str, ...]:
    """Return the words of a name or a dotted path that may speak of feedback, or () if it is about something else."""
    path = re.sub(r"(?i)is[_ ]?chosen", "good", re.sub(r"(?i)is[_ ]?rejected", "bad", path))
    path = _MEASURES_OF_AN_ANSWER.sub("quality", path)
    words = [word.lower() for word in _NAME_WORD.findall(path)]
    while words and words[-1] in _NEUTRAL_ENDS:
        words.pop()
    if not _OTHER_SUBJECTS.isdisjoint(words):
        return ()
    # A moderation service scores every text for each harm. Only its flag is a judgement.
    if "moderation" in words and words[-1] not in _COMPLAINT_ENDS | _STATUS_ENDS:
        return ()
    return tuple(words)


@lru_cache(maxsize=4096)
def roles_by_name(path: str) -> tuple[str, ...]:
    """Return the feedback roles that a name or a dotted path suggests."""
    words = _name_words(path)
    if not words:
        return ()
    end = words[-1]
    is_suggested = {
        "label": end in _LABEL_ENDS | _COMPLAINT_ENDS | _STATUS_ENDS or not _LABEL_WORDS.isdisjoint(words),
        "score": end in _SCORE_ENDS or not _SCORE_WORDS.isdisjoint(words),
        "rank": end in _RANK_ENDS,
    }
    if is_suggested["score"] and not _FAULT_WORDS.isdisjoint(words):
        is_suggested["rank"] = True
    if _KIND_OF_RATING.search(path):
        is_suggested["score"] = False
    return tuple(role for role in is_suggested if is_suggested[role])


def is_complaint(path: str) -> bool:
    """True for a name such as `thumbs_down` or `flagged`, under which true means a bad answer."""
    return not _COMPLAINT_ENDS.isdisjoint(_name_words(path)[-1:])


def judges_episodes(path: str) -> bool:
    """True for a name such as `reward` or `success`, which judges all that an agent did."""
    return not _OUTCOME_WORDS.isdisjoint(_name_words(path))


def roles_of_warning_sign(path: str, value: Any) -> list[str]:
    """Return the roles that a value could be read in, the likeliest first, if it may mark its answer as a bad one.

    Any score or rank may do so. A label that says good does not.
    """
    named = roles_by_name(path)
    is_short_text = isinstance(value, str) and len(value) <= _MAX_LABEL_LENGTH
    if is_short_text and judgement_text(value) in _DISLIKES and _name_words(path):
        return ["label"]
    if not named or is_unjudged(value):
        return []
    if is_complaint(path):
        if as_boolean(value):
            return ["label", "rank"]
        if (as_score(value) or 0) > 0:  # such as a count of downvotes, where lower is better
            return ["rank", "label"]
        return []

    roles: list[str] = []
    if not isinstance(value, bool) and as_score(value) is not None:
        roles = [role for role in ("rank", "score") if role in named]
    if "label" not in named:
        return roles

    end = _name_words(path)[-1]
    if end in _STATUS_ENDS:
        is_bad = VERDICTS.get(judgement_text(value)) is False
    elif as_label(value) is None:
        # Feedback of more words is a comment, but a rating such as "Not at all helpful" is not.
        is_word = not roles and is_short_text and (end == "rating" or len(value.split()) <= _MAX_LABEL_WORDS)
        is_bad = is_word and (end in _JUDGEMENT_ENDS or judgement_text(value) in _LOW_GRADES)
    else:
        is_bad = not as_label(value) or bool(roles)  # A 1 may also be the lowest of five stars.
    if is_bad:
        roles.append("label")
    return roles
