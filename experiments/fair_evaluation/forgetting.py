"""How far training has moved a model on text that has nothing to do with the task."""

from typing import Any

import torch

from experiments.grid import Row

# Written by a model for this experiment, so that no pretraining set holds them.
PASSAGES = (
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


@torch.no_grad()
def on_unrelated_text(tuned: Any, base: Any, tokenizer: Any) -> Row:
    """Means over tokens, in nats: the tuned model's loss, and the exact KL(tuned || base)."""
    losses, divergences = [], []
    for passage in PASSAGES:
        tokens = torch.tensor(tokenizer.encode(passage), device=tuned.device)
        log_p, log_base = (model(tokens[None, :-1]).logits[0].float().log_softmax(-1) for model in (tuned, base))
        losses.append(-log_p.gather(1, tokens[1:, None]))
        divergences.append((log_p.exp() * (log_p - log_base)).sum(1))
    return {"text_loss": torch.cat(losses).mean().item(), "text_kl": torch.cat(divergences).mean().item()}
