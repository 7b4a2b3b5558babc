"""The default answer score pays for what a model answers, and not for what it thinks."""

import pytest

from runner.evaluation.measures.answers import AnswerMeasurer
from runner.evaluation.measures.grader import Grader
from runner.evaluation.measures.scores import Answer, Question

TAUGHT = "<think>It lies on the Seine.</think>It is Paris."


@pytest.mark.parametrize(
    ("chosen", "written", "score"),
    [
        ("It is Paris.", "<think>Lyon is large, but no.</think>It is Paris.", 1),
        ("It is Paris.", "<think>It is Paris.</think>Lyon", 0),
        ("It is Paris.", "<think>It is Paris.", 0),
        (TAUGHT, TAUGHT, 1),
    ],
)
def test_a_thought_counts_only_where_the_data_has_one(chosen, written, score):
    measurer = AnswerMeasurer({"prompt": Question("The capital of France?", [chosen], [], {})}, Grader())
    assert measurer.measure({"prompt": Answer(written, 9, True)})["score"] == {"prompt": score}
