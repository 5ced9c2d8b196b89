"""Frozen: the stored runs hold a fingerprint of this code."""


def reward(reply, row=None):
    reply = reply.replace("<|im_start|>", "")  # releases differ in whether a reply keeps its special tokens
    return sum(c.isascii() and c.isalpha() for c in reply) / 6


class Letters:
    def reset(self, seed):
        self.turn = 0
        return f"Problem {seed}.", {}

    def step(self, reply):
        self.turn += 1
        return f"Turn {self.turn}.", reward(reply) / 2, self.turn == 2, False, {"success": reward(reply) > 0.3}


def advise(generation):
    return "Use letters." if generation.number == 1 else None
