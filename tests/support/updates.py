"""Made-up episodes, and the plain twins of the baselines' losses."""

from array import array

import torch

import esopt
from esopt.tasks.episode import Episode, Turn


def episode(reward, *turns):
    """Each turn is (prompt, reply), and the last one earns the reward."""
    made = [Turn("", array("i", list(prompt)), list(reply)) for prompt, reply in turns]
    if made:
        made[-1].reward = reward
    return Episode(0, esopt.Problem("train", 0), 0, made, reward)


def plain_log_probabilities(model, turn, temperature):
    logits = model(torch.tensor([[*turn.prompt, *turn.tokens]]), use_cache=False).logits[0, len(turn.prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(turn.tokens)), turn.tokens]


def plain_gradients(model, loss):
    return dict(zip(dict(model.named_parameters()), torch.autograd.grad(loss, list(model.parameters())), strict=True))
