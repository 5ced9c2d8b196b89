# ruff: noqa: RUF001
import random
import time
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import psutil
import pytest

from experiments.math_docvqa.grading import anls, math_score

# answer | gold
EQUAL = r"""
-5 | -5
+5 | 5
−5 | -5
- 5 | -5
035 | 35
35.0 | 35
35. | 35
３５ | 35
1e3 | 1000
1,000 | 1000
1000 | 1,000
1{,}234{,}567 | 1234567
1\,000 | 1000
10,\!000 | 10000
1 000 000 | 1000000
-12,345.50 | -12345.5
\$1,250 | 1250
\frac{1,000}{3} | 1000/3
1/2 | \frac{1}{2}
0.5 | \frac12
.5 | 1/2
\dfrac{2}{4} | 0.5
-\frac{3}{4} | \frac{-3}{4}
\frac{10}{2} | 5
½ | 0.5
2\frac{1}{2} | 2.5
2 1/2 | 5/2
0.333333 | 1/3
\sqrt{12} | 2\sqrt{3}
2√3 | 2\sqrt3
sqrt(2)/2 | \frac{1}{\sqrt{2}}
2*sqrt(3) | \sqrt{12}
\sqrt[3]{27} | 3
1.414214 | \sqrt2
\frac{1+\sqrt{5}}{2} | \frac{\sqrt5}{2}+\frac12
\sqrt{2}\sqrt{2}-2 | 0
2^{10} | 1024
2^10 | 1024
2**10 | 1024
5² | 25
2^{-3} | 0.125
10^{-20} | \frac{1}{10^{20}}
3 \times 10^{8} | 300000000
1.5\times10^{-9} | 0.0000000015
2^{2006} | 4^{1003}
5! | 120
\binom{5}{2} | 10
\log_2 8 | 3
2π | 2\pi
pi/2 | \frac{\pi}{2}
(1, 2) | (1,2)
\left(\frac{1}{2}, -3\right) | (0.5,-3)
(1,234) | (1, 234)
(3,2,1) | (3, 2, 1)
[0, \infty) | \left[0,\infty\right)
\{1,2,3\} | \{3,2,1\}
2, 3 | 3, 2
2 \text{ and } 3 | 2,3
\pm 2 | -2, 2
x = 5 | 5
n=12 | 12
3 + 4 = 7 | 7
(x+1)^2 | x^2+2x+1
2 + 3i | 3i+2
45^\circ | 45
45° | 45^{\circ}
25\% | 25
25% | 0.25
12 \text{ cm}^2 | 12
12\text{ square units} | 12
5 m | 5
18 dollars | 18
9\pi \text{ cm} | 9\pi
\text{42} | 42
\mathbf{42} | 42
\textbf{(B)} | B
\text{Yes} | yes
\begin{pmatrix}1\\2\end{pmatrix} | \begin{pmatrix} 1 \\ 2 \end{pmatrix}
"""
UNEQUAL = r"""
5 | -5
−5 | 5
1/2 | 12
1.2 | 12
2\sqrt{3} | 2
2 | 2\sqrt{3}
2\sqrt{3} | 3
2^{10} | 210
2^{10} | 2
2m | 2
5! | 5
2\pi | 2
2 pi | 2
5 million | 5
0.33 | 1/3
3.14 | \pi
35.0000001 | 35
1000001 | 1000000
100000000000000000001 | 100000000000000000000
2^{100}+1 | 2^{100}
0.0000001 | 0.0000002
1e-9 | 0
10^{-20} | 10^{-21}
10^{-20} | 0
\frac{1}{2^{99}} | \frac{1}{2^{98}}
\frac{1}{2004!} | \frac{1}{2006!}
2\times10^{-9} | 0.000000003
0.0000001 | \frac{1}{5000000}
x = 0.0000001 | 0.0000002
(0.0000001, 1) | (0.0000002, 1)
\sqrt{2}+10^{-30} | \sqrt{2}
(2,1) | (1,2)
(1,2,3) | (3,2,1)
(1,2) | 12
(1,234) | 1234
(1,2] | (1,2)
1,2 | 12
1, 234 | 1234
3 4 | 12
3 4 | 7
3, 5 | 5
3, 5 | 3
3 or 5 | 5
3 or 5 | 3
5 \text{ or maybe 7} | 5
5 (or 7) | 5
5 or more | 5
x=3 \text{ or } x=5 | 5
3; 5 | 5
\pm 5 | 5
\{3,5\} | 5
2 | 2, 3
not 5 | 5
x > 5 | 5
x \neq 5 | 5
1/0 | 5
\frac{1}{ | 1
I do not know | 0
"""


def pairs(table):
    return [line.split(" | ") for line in table.strip().splitlines()]


@pytest.mark.parametrize("form", ["Final answer: \\boxed{%s}", "So.\nAnswer: %s", "**Final Answer:** $%s$."])
def test_equal_values_score_and_others_do_not(form):
    assert [pair for pair in pairs(EQUAL) if math_score(form % pair[0], pair[1]) != 1] == []
    assert [pair for pair in pairs(UNEQUAL) if math_score(form % pair[0], pair[1]) != 0] == []


@pytest.mark.parametrize(
    "reply",
    [
        "Answer: 35",
        "ANSWER：35",
        "final answer:35\r\n",
        "Final answer: Answer: 35",
        "Final answer: Final Answer: **35**",
        "Final answer: \\boxed{Answer: 35}",
        "Final answer: \\boxed{\\text{Answer: } 35}",
        "Final answer:\nAnswer: 35",
        "**Answer**: 35",
        "**Final answer: 35**",
        "**Answer:**35",
        "### Final Answer:\n\n$$\n\\boxed{35}\n$$",
        "### Final Answer\nIt follows that \\(\\boxed{35}\\).",
        "Answer:\n\\[\n35\n\\]",
        "> - ✅ *Answer:* `35` ✅",
        "$\\text{Answer: } 35$",
        "Answer: The number of ways is\n\\[\\boxed{35}\\]",
        "Final answer: The answer is **35**.",
        "Final answer: There are 35 ways.",
        "Final answer: 35 (since 5 * 7 = 35)",
        "Final answer: $\\boxed{\\boxed{35}}$",
        "Final answer: \\boxed{35} \\boxed{35}",
        "Final answer: m + n = 12 + 23 = \\boxed{35}",
        "Answer: 12\nNo, wait.\nAnswer: 35\nI checked it 2 times.",
        "\\boxed{12} was wrong, and it is \\boxed{35}",
        "\\boxed{12}\n\n\\boxed{35}",
        "\\boxed{12}\nAnswer: 35",
        "Answer: \\boxed{\n35\n}",
        "<think>Answer: 12</think>Answer: 35",
        "Answer: 12\n</think>\n\\boxed {35}",
    ],
)
def test_markers_and_decoration(reply):
    assert (math_score(reply, "35"), math_score(reply, 35), math_score(reply, "12")) == (1, 1, 0)


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "35",
        "I think it is 35.",
        "Answer:",
        "Answer: \\boxed{}",
        "\\boxed{35",
        "<think>Answer: 35",
        "\\boxed{35}\nAnswer: 36",
        "Answer: \\boxed{34} or \\boxed{35}",
        "Answer: $\\boxed{34}$, $\\boxed{35}$",
        "Answer: \\boxed{34}\\boxed{35}",
        "It is \\boxed{34} \\text{ or perhaps } \\boxed{35}",
        "Answer: 34 or \\boxed{35}",
        "Answer: \\boxed{35} (or maybe 36)",
        "Answer: The answer is not 35",
        "Answer: " + ", ".join(map(str, range(100))),
        "Answer: " + "9" * 10_000,
        "Answer: \ud800 \x00",
    ],
    ids=lambda reply: ascii(reply[:40]),
)
def test_no_answer_and_hedges(reply):
    score = math_score(reply, "35")
    assert score == 0 and type(score) is float


def test_fractions_are_equal_only_by_value():
    generator = random.Random(0)
    for _ in range(40):
        a, b, c, d = (generator.choice([-2, -1, 1, 2, 4]) for _ in range(4))
        assert math_score(f"Answer: \\frac{{{a}}}{{{abs(b)}}}", f"{c}/{abs(d)}") == (
            Fraction(a, abs(b)) == Fraction(c, abs(d))
        )


def test_any_text_gets_a_score():
    generator = random.Random(0)
    pieces = [
        "\\boxed{",
        "}",
        "{",
        "Answer:",
        "\n",
        " ",
        "*",
        "$",
        "\\text{",
        "or",
        "(",
        ")",
        "7",
        ",",
        "\\",
        "ab",
        "^",
    ]
    for _ in range(200):
        assert math_score("".join(generator.choices(pieces, k=12)), "123456") == 0
    for piece in [*pieces, "\\boxed{1}", " ab", "1 ", "is ", " (ab"]:
        assert math_score(f"Answer: 1{piece * 50_000}", "123456") == 0


def test_a_hang_in_a_thread_ends_and_leaves_no_process():
    def graders():
        return [child for child in psutil.Process().children() if "equivalence.py" in " ".join(child.cmdline())]

    with ThreadPoolExecutor(4) as threads:
        replies = [f"Answer: \\sqrt{{{n * n}}}" for n in range(8)]
        assert list(threads.map(math_score, replies, ["5"] * 8)) == [0, 0, 0, 0, 0, 1, 0, 0]
        [grader] = graders()
        assert threads.submit(math_score, "Answer: 9^{9^{9^{9}}}", "5").result(timeout=120) == 0
    assert not grader.is_running() and not graders()
    assert math_score("Answer: 10/2", "5") == 1

    [grader] = graders()
    grader.kill()  # between two answers, as the system might
    while grader.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.01)
    assert math_score("Answer: 15/3", "5") == 1


@pytest.mark.parametrize(
    ("prediction", "golds", "score"),
    [
        ("The  LinnSequencer.", ["x", "the linnsequencer"], 1),
        ("$110,000", ["110 000"], 1),
        ("110000", ["110,000"], 6 / 7),
        ("abcd", ["abxy"], 0),  # a distance of exactly one half
        ("abcde", ["abcxy"], 0.6),
        ("**Final answer:** Answer: SMPTE", "smpte", 1),
        ("дом 5", ["кот 5"], 0.6),
        ("cafe\u0301", ["café"], 1),
        ("16", [16], 1),
        ("", [""], 0),
        ("?!", ["?!"], 0),
        ("a", [], 0),
    ],
)
def test_anls(prediction, golds, score):
    assert anls(prediction, golds) == pytest.approx(score) and type(anls(prediction, golds)) is float
