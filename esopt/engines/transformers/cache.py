"""What has been computed, by member and prefix.

Each cached token has a slot for its keys and values. Slots form a trie with a root for each member, so episodes
share their common prefixes and no member can read another's. A slot lives while an episode's prefix runs through it.

Recurrent layers cannot be rewound to an earlier token. Their state is kept at chosen slots, as checkpoints.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor

SPARE = 0  # as a token slot it takes writes that nobody reads; as a state slot it is the zero initial state
SLACK = 1.15  # the tensors of a cache may take this many times its budget


@dataclass(frozen=True)
class Slots:
    tokens: int = 0
    states: int = 0

    def __add__(self, other: "Slots") -> "Slots":
        return Slots(self.tokens + other.tokens, self.states + other.states)


class SlotPool:
    """Numbered slots in a set of tensors that grow on demand."""

    def __init__(self, tensors: dict[tuple[str, int], Tensor]) -> None:
        self.tensors = tensors  # by (kind, layer), each [slots, ...]
        self.slot_bytes = sum(tensor[SPARE].nbytes for tensor in tensors.values())
        self.free: list[int] = []
        self.size = SPARE + 1  # the slots that have ever been taken
        self.capacity = min(map(len, tensors.values()), default=0)
        self._has_moved = False

    @property
    def used(self) -> int:
        return self.size - len(self.free)

    def take(self) -> int:
        if self.free:
            return self.free.pop()
        self.size += 1
        return self.size - 1

    def allocate(self) -> bool:
        """Make room for the slots taken so far. Returns whether the tensors have moved since the last call."""
        if self.tensors and self.capacity < self.size:
            self.rebuild(range(self.capacity))
        moved, self._has_moved = self._has_moved, False
        return moved

    def rebuild(self, kept: Sequence[int]) -> None:
        """New tensors, with the `kept` slots first and a little room to grow."""
        self.capacity, self._has_moved = self.size + self.size // 16, True
        index = torch.tensor(kept, device=next(iter(self.tensors.values())).device)
        for key, old in self.tensors.items():
            self.tensors[key] = old.new_empty((self.capacity, *old.shape[1:]))
            torch.index_select(old, 0, index, out=self.tensors[key][: len(kept)])


class State:
    """The recurrent layers' state after a prefix's first `length` tokens. Its slot is free once nobody holds it."""

    def __init__(self, pool: SlotPool, length: int) -> None:
        self._free = pool.free
        self.slot = pool.take()
        self.length = length

    def __del__(self) -> None:
        self._free.append(self.slot)


@dataclass(eq=False)
class CachedPrefix:
    """One episode's path through the trie."""

    member: int
    slots: "array[int]"  # each step copies these for every row, which with a list would outlast a GPU's step
    computed: int  # tokens that have been run; after a fall back to a checkpoint, fewer than there are slots
    state: State | None = None
    checkpoints: list[State] = field(default_factory=list)

    @property
    def may_overwrite_state(self) -> bool:
        return self.state is not None and self.state not in self.checkpoints


class Cache:
    def __init__(self, backbone: Any) -> None:
        self._backbone = backbone
        self.reset()

    def reset(self) -> None:
        """Forget everything, and give the memory back."""
        config, device, dtype = self._backbone.config, self._backbone.device, self._backbone.dtype
        tokens: dict[tuple[str, int], Tensor] = {}
        states: dict[tuple[str, int], Tensor] = {}
        for index, layer in enumerate(self._backbone.layers):
            if mixer := getattr(layer, "linear_attn", None):
                recent = (1, mixer.conv_kernel_size - 1, mixer.conv_dim)
                recurrent = (1, mixer.num_v_heads, mixer.head_v_dim, mixer.head_k_dim)
                states["recent", index] = torch.zeros(recent, device=device, dtype=dtype)
                states["recurrent", index] = torch.zeros(recurrent, device=device)
            else:
                shape = (1, config.num_key_value_heads, layer.self_attn.head_dim)
                tokens |= {(kind, index): torch.zeros(shape, device=device, dtype=dtype) for kind in ("keys", "values")}
        self.tokens, self.states = SlotPool(tokens), SlotPool(states)
        self.recurrent = bool(states)
        self.clear()

    def clear(self) -> None:
        """Forget everything, and keep the memory."""
        self.tokens, self.states = SlotPool(self.tokens.tensors), SlotPool(self.states.tensors)
        self._child: dict[tuple[int, int], int] = {}  # (parent slot, token) -> slot; member m's root is ~m
        self._edge: dict[int, tuple[int, int]] = {}  # the inverse
        self._users: dict[int, int] = {}
        self._checkpoints: WeakValueDictionary[int, State] = WeakValueDictionary()
        self._live_states: WeakSet[State] = WeakSet()

    @property
    def held_bytes(self) -> int:
        return self.bytes_of(Slots(self.tokens.capacity, self.states.capacity))

    def bytes_of(self, slots: Slots) -> int:
        return slots.tokens * self.tokens.slot_bytes + slots.states * self.states.slot_bytes

    def bytes_with(self, more: Slots) -> int:
        """What it would need. Free token slots lie scattered, so their memory cannot go to states."""
        tokens = max(self.tokens.used + more.tokens, self.tokens.size if self.recurrent else 0)
        return self.bytes_of(Slots(tokens, self.states.used + more.states))

    def give_back_beyond(self, budget: int) -> None:
        """Tokens and states are not needed most at the same time, so one may have to make way for the other."""
        if self.held_bytes <= SLACK * budget:
            return
        if self.tokens.capacity > SLACK * self.tokens.size:
            self.tokens.rebuild(range(self.tokens.size))
        if self.states.capacity > SLACK * self.states.used:
            live = sorted(self._live_states, key=lambda state: state.slot)
            self.states.size, self.states.free[:] = len(live) + 1, []
            self.states.rebuild([SPARE, *(state.slot for state in live)])
            for slot, state in enumerate(live, SPARE + 1):
                state.slot = slot

    def find(self, member: int, tokens: Sequence[int]) -> CachedPrefix:
        """The longest cached prefix of `tokens`. The caller must `release` it."""
        slots, slot = array("i"), ~member
        for token in tokens:
            if (slot := self._child.get((slot, token), SPARE)) == SPARE:
                break
            self._users[slot] += 1
            slots.append(slot)
        if not self.recurrent:
            return CachedPrefix(member, slots, len(slots))
        on_path = dict(self._checkpoints)
        found = [on_path[slot] for slot in slots if slot in on_path]
        if not found:
            return CachedPrefix(member, slots, 0)
        # The first checkpoint is the one that other episodes are most likely to start from.
        return CachedPrefix(member, slots, found[-1].length, found[-1], found[:1] + found[1:][-1:])

    def extend(self, prefix: CachedPrefix, tokens: Sequence[int]) -> list[int]:
        """Move the prefix on by `tokens`. Returns the slots to write them to: SPARE for those cached already."""
        writes = [SPARE] * min(len(prefix.slots) - prefix.computed, len(tokens))
        for token in tokens[len(writes) :]:
            edge = (prefix.slots[-1] if prefix.slots else ~prefix.member, token)
            if edge in self._child:
                slot = self._child[edge]
                self._users[slot] += 1
                writes.append(SPARE)
            else:
                slot = self._child[edge] = self.tokens.take()
                self._edge[slot], self._users[slot] = edge, 1
                writes.append(slot)
            prefix.slots.append(slot)
        prefix.computed += len(tokens)
        if self.recurrent:
            if prefix.state is None or not prefix.may_overwrite_state:
                prefix.state = State(self.states, prefix.computed)
                self._live_states.add(prefix.state)
            prefix.state.length = prefix.computed
        return writes

    def settle(self, prefix: CachedPrefix, token: int) -> None:
        """The prefix's last slot was filed under a stand-in, while the device still held its `token`."""
        slot = prefix.slots[-1]
        parent, _ = edge = self._edge.pop(slot)
        del self._child[edge]
        if self._child.setdefault((parent, token), slot) == slot:  # else it is a duplicate, and stays the prefix's own
            self._edge[slot] = parent, token

    def checkpoint(self, prefix: CachedPrefix, keep_last: bool = False) -> None:
        """Keep the prefix's current state, for any episode with the same prefix, in place of the last that it kept.

        Its first checkpoint stays too, while other episodes run through that.
        """
        if prefix.state is not None:
            # If another episode got here first, the prefix still holds its own state: a pass may be about to write it.
            new = self._checkpoints.setdefault(prefix.slots[prefix.computed - 1], prefix.state)
            shared = [old for old in prefix.checkpoints[:1] if self._users[prefix.slots[old.length - 1]] > 1]
            prefix.checkpoints = list(dict.fromkeys([*shared, *prefix.checkpoints[-1:] * keep_last, new]))

    def rest(self, prefix: CachedPrefix) -> None:
        """Between turns. With recurrent layers, tokens after the last checkpoint would have to run again anyway."""
        prefix.state = None
        if self.recurrent:
            self._shorten(prefix, prefix.checkpoints[-1].length if prefix.checkpoints else 0)

    def release(self, prefix: CachedPrefix) -> None:
        self._shorten(prefix, 0)
        prefix.state, prefix.checkpoints = None, []

    def _shorten(self, prefix: CachedPrefix, length: int) -> None:
        for slot in prefix.slots[length:]:
            self._users[slot] -= 1
            if not self._users[slot]:
                del self._users[slot]
                if edge := self._edge.pop(slot, None):
                    del self._child[edge]
                self._checkpoints.pop(slot, None)
                self.tokens.free.append(slot)
        prefix.slots = prefix.slots[:length]
