"""Frozen: the stored search holds a fingerprint of this file's bytes."""

SIGNATURE, DESCRIPTION = "guess()", "Low."


def instances(name):
    return [0]


def play(function, instance):
    return function()


def cost(instance, answer, seed):
    return answer
