"""WebArena's three evaluators, by the rules of VisualAgentBench, which the paper ran."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from playwright.sync_api import Error, Page

from experiments.webarena.browser import settle, visit
from experiments.webarena.data import Record
from experiments.webarena.judge import Judge
from experiments.webarena.lookups import Lookups, parse_lookup
from experiments.webarena.sites import Sites

OR = " |OR| "
MATCHES = ("exact_match", "must_include", "fuzzy_match")


def clean(text: str) -> str:
    text = text.strip()
    return (text[1:-1] if text[:1] == text[-1:] and text[:1] in "'\"" else text).lower()


def includes(text: str, reference: str) -> bool:
    """A single word must be a word of the text, or a part of one between slashes, so that 0 is not found in 10."""
    text, options = clean(text), map(clean, reference.split(OR))
    return any(option in text and (len(_words(option)) != 1 or option in _words_and_parts(text)) for option in options)


def _words(text: str) -> list[str]:
    import nltk  # slow, and MiniWoB++ needs none of it

    # As nltk.word_tokenize, without the list of abbreviations that it would have to download.
    sentences = nltk.tokenize.PunktSentenceTokenizer().tokenize(text)
    return [word for sentence in sentences for word in nltk.tokenize.NLTKWordTokenizer().tokenize(sentence)]


def _words_and_parts(text: str) -> set[str]:
    return {part for word in _words(text) for part in (word, *word.split("/"))}


def url_matches(url: str, check: Record) -> bool:
    references = [reference.rstrip("/") for reference in check["reference_url"].split(OR)]
    return any(r in url if check.get("url_note") == "GOLD in PRED" else r == url.rstrip("/") for r in references)


def requirements(task: Record) -> list[Record]:
    """Each set of matches that the task asks for. An error means that it could not be scored."""
    check, found = task["eval"], []
    if not check["eval_types"] or set(check["eval_types"]) - {"string_match", "url_match", "program_html"}:
        raise ValueError("eval_types must list some of string_match, url_match and program_html")
    if "string_match" in check["eval_types"]:
        found.append(check["reference_answers"])
    if "url_match" in check["eval_types"] and not check["reference_url"].strip():
        raise ValueError("url_match needs a reference_url")
    if "program_html" in check["eval_types"]:
        for target in check["program_html"] or [{}]:
            for text in (target["url"], target["locator"]):
                if text.startswith("func:"):
                    parse_lookup(text)
            found.append(target["required_contents"])
    for required in found:
        if not required or required.keys() - set(MATCHES):
            raise ValueError(f"what is required must be among {', '.join(MATCHES)}")
        if not all(_listed(v) and all(isinstance(text, str) for text in _listed(v)) for v in required.values()):
            raise ValueError("a reference must be text or a list of texts")
    return found


@dataclass(frozen=True)
class Evaluation:
    task: Record  # with the sites' addresses in place
    sites: Sites
    judge: Judge | None
    pause: float

    def passed(self, page: Page, answer: str) -> bool:
        """All of the task's checks, that of the address first: page checks move the page."""
        check = self.task["eval"]
        kinds = check["eval_types"]
        return (
            ("url_match" not in kinds or url_matches(page.url, check))
            and ("string_match" not in kinds or self._matches(answer, check["reference_answers"]))
            and ("program_html" not in kinds or all(self._shows(page, target) for target in check["program_html"]))
        )

    def _shows(self, page: Page, target: Record) -> bool:
        look_up, url, locator = Lookups(page, self.sites), target["url"], target["locator"].strip()
        if url != "last":
            visit(page, look_up(url) if url.startswith("func:") else url)
            settle(page, self.pause)
        if locator.startswith("func:"):
            text = look_up(locator)
        elif locator:
            for script in target.get("prep_actions", ()):
                _evaluate(page, script)
                settle(page, 0)
            text = _evaluate(page, locator)
        else:
            text = page.content()
        return self._matches(text, target["required_contents"])

    def _matches(self, text: str, required: Record) -> bool:
        exact, included, judged = (_listed(required.get(kind, [])) for kind in MATCHES)
        return (
            all(clean(text) == clean(reference) for reference in exact)
            and all(includes(text, reference) for reference in included)
            and (not judged or self._judged(text, ", ".join(judged)))
        )

    def _judged(self, text: str, reference: str) -> bool:
        assert self.judge
        if not text.strip():
            return False
        if reference != "N/A":
            return self.judge.accepts(self.task["intent"], reference, text)
        reason = self.task["eval"].get("string_note") or ""
        return clean(text) == "n/a" or self.judge.accepts(self.task["intent"], reason, text, impossible=True)


def _evaluate(page: Page, script: str) -> str:
    with suppress(Error):
        return str(page.evaluate(f"() => {script}"))
    page.evaluate("0")  # raises if it was the browser that failed, and not the script on a wrong page
    return ""


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
