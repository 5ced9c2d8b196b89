"""Trace2Skill. `distil` is the algorithm: analyse, propose, merge, apply, cap."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import TypeVar

from esopt import final_answer
from experiments.skills import prompts
from experiments.skills.models import TOO_LONG, Model, Prompt
from experiments.skills.patches import Edit, Patch, apply, parse_patch, shorten
from experiments.skills.skill import Domain, Skill
from experiments.skills.traces import Trace, render

log = logging.getLogger(__name__)
T = TypeVar("T")

FAN_IN, LEVELS, LESSONS = 5, 5, 3
_ITEM = re.compile(r"^(?:#+ *\**|\*\*)(cause|path|lesson)s?\b", re.IGNORECASE | re.MULTILINE)


def distil(
    traces: Sequence[Trace], domain: Domain, analyst: Model, seed: int = 0, retries: int = 4, start: str | None = None
) -> Skill:
    """A skill from traces that `select` chose. An unusable reply is continued or corrected `retries` times."""
    start = domain.start if start is None else start
    stages = _Stages(domain, analyst, seed, retries, start, Counter(traces=len(traces), edits=0))
    records = stages.analyse(traces)
    patches = stages.propose(records)
    patch = stages.merge(patches)
    uncapped = stages.apply(patch)
    if uncapped == start:
        log.warning(f"Trace2Skill left the skill as it was: {dict(stages.counts)}")
    return Skill(stages.cap(uncapped), uncapped, dict(stages.counts))


@dataclass
class _Stages:
    domain: Domain
    analyst: Model
    seed: int
    retries: int
    skill: str  # every proposal and merge sees it as it was at the start
    counts: Counter[str] = field(default_factory=Counter)

    def analyse(self, traces: Sequence[Trace]) -> list[str]:
        """A record for each problem: all that its traces taught."""
        traces = sorted(traces, key=lambda trace: trace.problem)
        asked = [prompts.analysis(self.domain, render(trace, self.domain), trace.succeeded) for trace in traces]
        reports = zip(traces, self._ask("reports", asked, _parse_report), strict=True)
        found = [(t.problem, f"From a {'success' if t.succeeded else 'failure'}:\n{r}") for t, r in reports if r]
        return ["\n\n".join(text for _, text in group) for _, group in groupby(found, key=lambda pair: pair[0])]

    def propose(self, records: list[str]) -> list[Patch]:
        asked = [prompts.proposal(self.domain, self.skill, record) for record in records]
        return [patch for patch in self._ask("patches", asked, parse_patch) if patch]

    def merge(self, patches: list[Patch]) -> Patch:
        """In a tree. A group that fails to merge goes up as it is, so nothing is lost."""
        for level in range(LEVELS + 1):
            size = FAN_IN if level < LEVELS else max(len(patches), 1)
            groups = [patches[start : start + size] for start in range(0, len(patches), size)]
            asked = [prompts.merge(self.domain, self.skill, group) for group in groups if len(group) > 1]
            merged = iter(self._ask("merges", asked, parse_patch))
            patches = []
            for group in groups:
                patches += [patch] if len(group) > 1 and (patch := next(merged)) else group
        return list({str(edit): edit for patch in patches for edit in patch}.values())

    def apply(self, patch: Patch) -> str:
        """Edits go in by code. The analyst is asked only about those whose anchor is not there."""
        skill, adrift = self._apply(self.skill, patch)
        repaired = self._ask("anchors", [prompts.anchoring(self.domain, skill, edit) for edit in adrift], parse_patch)
        skill, lost = self._apply(skill, [(new or [old])[0] for old, new in zip(adrift, repaired, strict=True)])
        if lost:
            self.counts["edits_lost"] = len(lost)
            log.warning(f"{len(lost)} edits were skipped: the text that they point to is not in the skill.")
        return skill

    def cap(self, skill: str) -> str:
        limit = self.domain.max_lines

        def fitting(reply: str) -> str:
            text = re.sub(r"(?s)^```\w*\n(.*)\n```$", r"\1", reply.strip()).strip()
            if not (text.startswith("#") and 1 < len(text.splitlines()) <= limit):
                raise ValueError(f"it has {len(text.splitlines())} lines, and needs a # title and 2 to {limit} lines")
            return text

        if len(skill.splitlines()) <= limit:
            return skill
        return self._ask("rewrites", [prompts.shortening(self.domain, skill)], fitting)[0] or shorten(skill, limit)

    def _apply(self, skill: str, patch: Patch) -> tuple[str, list[Edit]]:
        adrift = []
        for edit in patch:
            if (edited := apply(skill, edit)) is None:
                adrift.append(edit)
            elif edited.strip() and edited != skill:
                skill = edited
                self.counts["edits"] += 1
        return skill, adrift

    def _ask(self, stage: str, asked: list[Prompt], parse: Callable[[str], T]) -> list[T | None]:
        """All at once, then again for the replies that were cut off or would not parse. None where that never ends."""
        results: list[T | None] = [None] * len(asked)
        pending = {index: (prompt, "") for index, prompt in enumerate(asked)}  # with the reply so far
        for attempt in range(self.retries + 1):
            if not (current := pending):
                break
            answers, pending = self.analyst.ask([prompt for prompt, _ in current.values()], self.seed + attempt), {}
            for (index, (_, begun)), answer in zip(current.items(), answers, strict=True):
                text, (*question, opening) = begun + final_answer(answer.text), asked[index]
                said = [*question, {"role": "assistant", "content": text}]
                if answer == TOO_LONG:
                    self.counts["prompts_too_long"] += 1
                elif answer.cut_off and attempt < self.retries:
                    # Cut off while thinking, it has nothing to go on from, and is asked afresh.
                    go_on = [*said, {"role": "user", "content": prompts.CONTINUE}]
                    pending[index] = go_on if text else asked[index], text
                else:
                    try:
                        # Of a reply that was never finished, only whole lines count.
                        results[index] = parse(text.rpartition("\n")[0] if answer.cut_off else text)
                    except ValueError as error:
                        pending[index] = [*said, {"role": "user", "content": prompts.correction(error)}, opening], ""
        self.counts.update(+Counter({stage: len(asked) - results.count(None), f"{stage}_lost": results.count(None)}))
        return results


def _parse_report(reply: str) -> str:
    """The cause and the lessons. A success's path only led the analyst to them."""
    parts = _ITEM.split(reply)[1:]
    items = [(kind.lower(), text.strip(" :*\n")) for kind, text in zip(parts[::2], parts[1::2], strict=True)]
    causes, lessons = ([f"{k}: {text}" for kind, text in items if kind == k and text] for k in ("cause", "lesson"))
    if not (causes or lessons):
        raise ValueError('there is no "## Lesson: title" heading with text under it')
    return "\n".join(causes[:1] + lessons[:LESSONS])
