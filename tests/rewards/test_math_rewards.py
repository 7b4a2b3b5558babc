"""`final_number` and `math` pay a right answer however it is written, and never a wrong one that shares its digits."""

import sys

import pytest

from runner.core.errors import Refusal
from runner.rewards.builtin import BUILT_IN

BOTH = [
    (r"\boxed{\frac{4}{9}}", r"\frac{5}{9}", 0),
    (r"so $\boxed{\dfrac{3}{4}}$.", "0.75", 1),
    (r"\boxed{\frac12}", r"\frac{2}{4}", 1),
    (r"\boxed{-\frac{1}{3}}", r"\frac{1}{3}", 0),
    (r"\boxed{\frac{-1}{3}}", r"-\frac{1}{3}", 1),
    (r"\boxed{2\frac{1}{2}}", "2.5", 1),
    (r"\boxed{12{,}500}", "12500", 1),
    (r"\boxed{12,\!500}", "500", 0),
    (r"That is \boxed{9} boxes for 4 shelves.", "9", 1),
    (r"First \boxed{3}, but no: \boxed{4}", "4", 1),
    (r"It is 4, so \boxed{4", "4", 0),
    (r"\boxed{x = 6}", "6", 1),
    (r"\boxed{45^\circ}", "45", 1),
    (r"\boxed{18 \text{ cm}^2}", "18", 1),
    (r"\boxed{\$1.50}", 1.5, 1),
    (r"\boxed{5\sqrt{2}}", r"3\sqrt{2}", 0),
    (r"\boxed{3\sqrt2}", r"3 \sqrt{2}", 1),
    (r"\boxed{\sqrt{2}}", "2", 0),
    (r"\boxed{2}", r"\sqrt{2}", 0),
    (r"\boxed{4\pi}", "4", 0),
    (r"\boxed{3^5}", "5", 0),
    (r"\boxed{(1, 7)}", "(2, 7)", 0),
    (r"\boxed{7}", "(2, 7)", 0),
    (r"\boxed{x + 1}", "2x + 1", 0),
    (r"\boxed{\frac{\sqrt{3}}{2}}", r"\frac{\sqrt{5}}{2}", 0),
    (r"The answer is $\frac{2}{5}$.", r"We find $\boxed{\frac{2}{5}}$ after 3 steps.", 1),
    (r"The answer is $\frac{1}{5}$.", "5", 0),
    (r"The answer is $\sqrt{7}$.", "7", 0),
    (r"The answer is $7\pi$.", "7", 0),
    ("#### Step 3\nThe total is 40.", "40", 1),
    ("#### 3. Add up\nThe total is 40.", "40", 1),
    ("It is 72.", "Half of 48 is 24, and 48 + 24 = 72.\n#### 72", 1),
    ("#### 72\nQuestion 2:", 72, 1),
    ("7", None, None),
    ("7", " ", None),
]
FINAL_NUMBER = [
    (r"The balance is -\$8", "-8", 1),
    (r"The balance is -\$8", "8", 0),
    ("It is 1e3", "1000", 1),
    ("It is 3/0", "3", 0),
    ("It is **42**.", "42", 1),
    ("It costs $5/hour", "5", 1),
    ("The area is 12 m^2", "12 square metres", 1),
    (r"It is $2 \times 10^{5}$", "5", 0),
]
MATH = [
    (r"\boxed{\frac{\sqrt{2}}{2}}", r"\frac{1}{\sqrt{2}}", 1),
    (r"\boxed{(x+1)^2}", "x^2 + 2x + 1", 1),
    (r"\boxed{(0, 1]}", "[0, 1]", 0),
]


@pytest.mark.parametrize(
    ("name", "cases"), [("final_number", BOTH + FINAL_NUMBER), ("math", BOTH + MATH)], ids=["final_number", "math"]
)
def test_answers_get_what_they_deserve(name, cases):
    texts, answers, _ = zip(*cases, strict=True)
    rewards = BUILT_IN[name]("solution")(completions=list(texts), solution=list(answers))
    assert [(*case, reward) for case, reward in zip(cases, rewards, strict=True) if reward != case[2]] == []


def test_math_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(Refusal, match=r"pip install .*\[math\]"):
        BUILT_IN["math"]("")


@pytest.mark.parametrize(
    ("reward", "completion", "answer", "paid"),
    [
        ("math", "18.", "18", 1),
        ("math", "**18**", "18", 1),
        ("math", r"She makes \$18 a day.", "18", 1),
        ("math", r"\boxed{12.5}", r"12.5\%", 1),
        ("math", r"\boxed{12.5\%}", r"\frac{25}{2}", 1),
        ("math", r"\boxed{13\%}", r"12.5\%", 0),
        ("math", "We square it.\nAnswer: 3\\sqrt{2}", r"\sqrt{18}", 1),
        ("math", "We square it.\nAnswer: 3\\sqrt{2}", "3", 0),
        ("math", r"The answer is 2^{10}.", "1024", 1),
        ("math", r"The answer is \(7\) eggs.", "7", 1),
        ("math", r"\boxed{1.6 \times 10^{-19}}", "1.6e-19", 1),
        ("math", r"\boxed{3.2 \times 10^{-19}}", [r"$1.6 \times 10^{-19}$"], 0),
        ("math", r"\boxed{-1 + 2e}", "2e-1", 1),
        ("final_number", r"\boxed{3}", r"2 \text{ or } 3", 0),
        ("final_number", r"\boxed{3}", "x = 2 or x = 3", 0),
        ("final_number", r"\boxed{4}", r"\boxed{x = 3; y = 4}", 0),
        ("final_number", r"\boxed{x = 2 \text{ or } x = 3}", "3", 0),
        ("final_number", r"\boxed{x=2 \lor x=3}", "3", 0),
        ("final_number", r"\boxed{x=2 \text{ or } x=3}", "$x = 2$ or $x = 3$", 1),
        ("final_number", r"\boxed{x = 1 + 2 = 3}", "3", 1),
        ("final_number", r"\boxed{\text{cats and dogs} = 3}", "3", 1),
        ("final_number", r"\boxed{2 \text{ or } 3}", "$2$ or $3$", 1),
    ],
)
def test_the_way_an_answer_is_written_does_not_decide_its_reward(reward, completion, answer, paid):
    if reward == "math":
        pytest.importorskip("math_verify")
    assert BUILT_IN[reward]("")([completion], answer=[answer]) == [paid]
