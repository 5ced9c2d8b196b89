"""Tells a model's thinking from its answer. Every grader and parser reads a reply through `final_answer`."""

# How each family of models opens and closes a block of thinking.
MARKERS = (("<think>", "</think>"),)


def final_answer(reply: str) -> str:
    """The reply without its thinking. A reply that was cut off while thinking has no answer."""
    for opening, closing in MARKERS:
        reply = reply.rpartition(closing)[2].partition(opening)[0]
    return reply


def unclosed_opening(text: str) -> str:
    """The marker of a block of thinking that the text opens and does not close, or nothing."""
    return next((opening for opening, closing in MARKERS if opening in text.rpartition(closing)[2]), "")
