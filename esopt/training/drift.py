"""How far training has moved a model on text that has nothing to do with the task."""

import tempfile

import numpy as np

from esopt.engines import Engine

# Written by a model for this purpose, so that no pretraining set holds them.
UNRELATED_TEXT = (
    "Bread rises because yeast feeds on the sugars in flour and gives off carbon dioxide. Kneading lines up the "
    "proteins into sheets that trap the gas, and a slow night in the cold gives the dough a sourer taste.",
    "The moon pulls hardest on the side of the earth that faces it and least on the far side. The oceans therefore "
    "bulge in two directions, and most coasts see two high tides in a little more than a day.",
    "def median(values):\n    ordered = sorted(values)\n    middle = len(ordered) // 2\n    if len(ordered) % 2:\n"
    "        return ordered[middle]\n    return (ordered[middle - 1] + ordered[middle]) / 2\n",
    "A train covers 180 kilometres in two hours, so its average speed is 90 kilometres an hour. At that speed "
    "another 45 kilometres would take half an hour, and the whole journey two and a half hours.",
    "She tuned the violin twice before the rehearsal, though it hardly needed it. The conductor was late, the rain "
    "had not stopped since morning, and nobody in the second row had practised the slow movement.",
    "When a central bank raises interest rates, borrowing becomes dearer and saving more attractive. Households and "
    "firms spend less, and after a delay of many months prices tend to rise more slowly.",
    "Printing with movable type made books far cheaper than copying by hand. Within a few generations spelling grew "
    "more regular, and scholars in distant countries could cite the same page of the same edition.",
    "Le matin, les oiseaux chantent avant le lever du soleil. Nous buvons un café, puis nous partons travailler à "
    "pied, sauf quand il pleut ou quand il fait trop froid.",
    "A vaccine shows the immune system a harmless piece of a germ. The cells that recognise it multiply, and some "
    "remain for years, so that a real infection is met more quickly than it would have been.",
    "Thank you for your message of last week. The parts that you ordered were sent this morning and should arrive "
    "by Friday. Please keep the receipt, since you will need it if anything has to be returned.",
)


class Drift:
    """KL(now || then) in nats a token, where `then` is the model as it was when this was made."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # With a large vocabulary, the predictions take hundreds of megabytes.
        self._then = tempfile.TemporaryFile()  # noqa: SIM115
        self._passages = []
        for text in UNRELATED_TEXT:
            tokens = engine.chat.tokenizer.encode(text)[: engine.context - 1][:-1]
            if tokens and (predicted := engine.predict(tokens)) is not None:
                np.save(self._then, _stored(predicted))
                self._passages.append(tokens)

    def measure(self) -> float | None:
        """Call this once. None if the engine cannot predict."""
        divergences: list[float] = []
        with self._then:
            self._then.seek(0)
            for tokens in self._passages:
                now, then = _normalised(_stored(self._engine.predict(tokens))), _normalised(np.load(self._then))
                divergences += (np.exp(now) * (now - then)).sum(1).tolist()
        return max(float(np.mean(divergences)), 0.0) if divergences else None


def _stored(log_probabilities: np.ndarray | None) -> np.ndarray:
    """In steps of 1/512 of a nat, down to -127. Both sides are rounded, so an unchanged model has a drift of 0."""
    assert log_probabilities is not None
    return np.rint(np.nan_to_num(log_probabilities, nan=-127).clip(-127, 0) * -512).astype(np.uint16)


def _normalised(stored: np.ndarray) -> np.ndarray:
    values = (stored.min(1, keepdims=True) - stored.astype(np.float32)) / 512
    return values - np.log(np.exp(values).sum(1, keepdims=True))
