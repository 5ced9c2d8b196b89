"""The two graders, which every method uses in training and in tests."""

import atexit
import json
import os
import re
import subprocess
import sys
import threading
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

from rapidfuzz.distance import Levenshtein

from esopt import EsoptError, final_answer
from experiments.math_docvqa.answers import answer_line, math_answer, plain

CORRECT = 0.5  # a score above this is a success, in either task
_DECIMAL = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?")
_PERCENT = re.compile(r"^(.*?) ?\\?%$")


def math_score(reply: str, gold: str | float) -> float:
    """1 if the reply's final answer equals `gold`, and otherwise 0. A comparison that takes over 3 s counts as 0."""
    if (found := math_answer(reply)) is None:
        return 0.0
    answer, wanted = plain(found), plain(str(gold))
    # Asked "what percentage", 25% is 25. Asked for a share, it is 0.25.
    readings = {(_PERCENT.sub(form, answer), _PERCENT.sub(form, wanted)) for form in (r"\1", r"\\frac{\1}{100}")}
    return float(any(_equal(*pair) for pair in sorted(readings) if all(pair)))


def anls(prediction: str, golds: Iterable[str]) -> float:
    """Normalised Levenshtein similarity to the nearest gold, or 0 if half the characters or more differ."""
    predicted = _words(answer_line(prediction) or final_answer(prediction))
    distances = [
        Levenshtein.normalized_distance(predicted, gold, score_cutoff=0.5)
        for gold in map(_words, [golds] if isinstance(golds, str) else golds)
        if predicted and gold
    ]
    return max((1 - distance for distance in distances if distance < 0.5), default=0.0)


def _words(text: str) -> str:
    """The paper's normal form, except that letters outside ASCII count as letters."""
    return re.sub(r"[\W_]+", " ", unicodedata.normalize("NFC", str(text)).lower()).strip()


def _equal(answer: str, gold: str) -> bool:
    if _DECIMAL.fullmatch(answer) and _DECIMAL.fullmatch(gold):  # nearly every answer, with no need of sympy
        return Fraction(answer) == Fraction(gold)
    return answer == gold or _checker.equal(answer, gold)


class _Checker:
    """Runs equivalence.py, which ends itself when a comparison takes too long or this process is gone."""

    _process: subprocess.Popen[bytes] | None

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)
        atexit.register(self._stop)

    def equal(self, answer: str, gold: str) -> bool:
        with self._lock:
            verdict = b""
            try:
                if self._process is None or self._process.poll() is not None:
                    self._start()
                verdict = self._exchange(f"{json.dumps([answer, gold])}\n")
            finally:
                if not verdict:  # it ended, or we were interrupted and its late verdict would meet the next question
                    self._stop()
            return verdict == b"1"

    def _start(self) -> None:
        self._stop()
        program = [sys.executable, "-P", str(Path(__file__).with_name("equivalence.py"))]
        self._process = subprocess.Popen(
            program,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # each thread's buffer would count against its memory
        )
        if self._exchange("") != b"ready":
            raise EsoptError(f"The math grader did not start. It needs math-verify; to see why, run {program[-1]}")

    def _exchange(self, line: str) -> bytes:
        assert self._process and self._process.stdin and self._process.stdout
        self._process.stdin.write(line.encode())
        self._process.stdin.flush()
        return self._process.stdout.readline().strip()

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()

    def _forget(self) -> None:
        self._process = None
        self._lock = threading.Lock()


_checker = _Checker()
