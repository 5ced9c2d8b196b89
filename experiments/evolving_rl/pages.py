"""From a page's HTML to a line for each interactive element. They depend on the page alone, never on the answer."""

from dataclasses import dataclass, field
from html.parser import HTMLParser

NAME_WORDS, DETAILS = 14, 3
VOID = {"area", "base", "br", "col", "embed", "hr", "img", "input", "link", "meta", "source", "track", "wbr"}
STATES = {"input_checked": "checked", "option_selected": "selected"}
TAG_ROLES = {
    "a": "link",
    "button": "button",
    "input": "textbox",
    "label": "label",
    "select": "combobox",
    "summary": "button",
    "textarea": "textbox",
}
INPUT_ROLES = {"button": "button", "checkbox": "checkbox", "radio": "radio", "search": "searchbox", "submit": "button"}
ROLES = {*TAG_ROLES.values(), *INPUT_ROLES.values(), "gridcell", "listbox", "menuitem", "option", "slider", "switch"}
ROLES |= {"menuitemcheckbox", "menuitemradio", "spinbutton", "tab", "treeitem"}


@dataclass(eq=False)
class Element:
    tag: str
    attributes: dict[str, str]
    words: list[str] = field(default_factory=list)  # the first of the text in it

    @property
    def role(self) -> str:
        typed = INPUT_ROLES.get(self.attributes.get("type", "")) if self.tag == "input" else None
        return (
            self.attributes.get("role")
            or self.attributes.get("aria_role")
            or typed
            or TAG_ROLES.get(self.tag, self.tag)
        )

    @property
    def name(self) -> str:
        labels = [self.attributes.get(key, "").split() for key in ("aria_label", "placeholder", "title", "alt")]
        return " ".join(next(filter(None, [labels[0], self.words, *labels[1:]]), [])[:NAME_WORDS])

    @property
    def is_interactive(self) -> bool:
        scripted = self.attributes.keys() & {"onclick", "tabindex", "contenteditable"}
        scripted |= {"is_clickable"} if self.is_true("is_clickable") else set()
        return bool(self.tag in TAG_ROLES or self.role in ROLES or scripted) and self.attributes.get("type") != "hidden"

    def is_true(self, key: str) -> bool:
        return self.attributes.get(key, "false").lower() not in ("false", "0")

    def line(self, ref: str) -> str:
        shown = self.attributes | {"value": self.attributes.get("input_value") or self.attributes.get("value", "")}
        values = {key: shown.get(key, "").split() for key in ("value", "type", "name", "placeholder", "title")}
        states = [state for key, state in STATES.items() if self.is_true(key)]
        details = [f'{key}="{" ".join(words[:NAME_WORDS])}"' for key, words in values.items() if words]
        return " ".join([f"[{ref}]", self.role, f'"{self.name}"', *details[:DETAILS], *states])


class Page(HTMLParser):
    def __init__(self, html: str, depth: int) -> None:
        super().__init__()
        self.listed: dict[str, Element] = {}  # by ref
        self.ref_of: dict[str, str] = {}  # by node id: the listed element that it is, or else the nearest around it
        self._depth, self._open = depth, list[tuple[Element, str]]()
        self.feed(html)
        self.close()

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        element = Element(tag, {key.replace("-", "_"): value or "" for key, value in attrs})
        ref = self._open[-1][1] if self._open else ""
        self.handle_data(element.attributes.get("alt", ""))  # a picture names the link around it
        if element.is_interactive and len(self._open) <= self._depth:
            ref = f"e{len(self.listed) + 1}"
            self.listed[ref] = element
        if ref:
            self.ref_of[element.attributes.get("backend_node_id", "")] = ref
        if tag not in VOID:
            self._open.append((element, ref))

    def handle_endtag(self, tag: str) -> None:
        if matches := [index for index, (element, _) in enumerate(self._open) if element.tag == tag]:
            del self._open[matches[-1] :]

    def handle_data(self, data: str) -> None:
        if (words := data.split()) and not self.cdata_elem:  # which is a script or a style sheet
            for element, _ in self._open:
                element.words += words[: NAME_WORDS - len(element.words)]
