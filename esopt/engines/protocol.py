"""What the rest of esopt needs of a language model: generate for members, and take updates."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from esopt.config import SamplingConfig
from esopt.engines.chat import Chat
from esopt.es.update import Member, Parameters, Update

if TYPE_CHECKING:
    import numpy as np

    from esopt.es.memory import Address


@dataclass(frozen=True)
class Request:
    episode: int  # one request of an episode at a time; lower numbers go first
    member: int  # an index into the decoder's members
    prompt: list[int]
    max_tokens: int
    seed: int
    stable_prefix_length: int = 0  # how many tokens of the prompt the episode's next prompt is expected to start with


@dataclass(frozen=True)
class Reply:
    episode: int
    tokens: list[int]  # as sampled, with the end token or stop string
    text: str  # without them
    cut_off: bool  # by max_tokens


class Decoder(Protocol):
    """Generates for a fixed set of members. What it does depends on the calls made, never on their timing."""

    computed_tokens: int

    @property
    def busy(self) -> bool: ...

    def submit(self, request: Request) -> None: ...

    def step(self) -> list[Reply]:
        """Do a little work, and return the replies that it finished."""

    def release(self, episode: int) -> None:
        """The episode is over: forget what was kept for its next turn."""


@runtime_checkable
class Engine(Protocol):
    """Inherit from this, and give the members that have no default."""

    chat: Chat
    parameter_count: int
    context: int  # most tokens of a prompt and its reply
    rows: int  # most replies decoded together
    model: Any = None  # the torch module, where it is in this process
    base: Mapping[str, Any] = {}  # the name, revision, dtype and file hashes of the checkpoint that it loaded

    def capacity(self, member: Member | None) -> int:
        """How many members of this kind one decoder can hold."""

    def batchable(self) -> Parameters:
        """The tensors on which members with `low_rank` noise can differ within a batch. It may be an empty tuple."""
        return "all"

    def obstacle_to_batching(self, member: Member) -> str | None:
        """Why members like this run one at a time, if they do."""
        return None

    def decoder(self, members: Sequence[Member | None], sampling: SamplingConfig) -> AbstractContextManager[Decoder]:
        """For members of one kind, or for `None`s: the unperturbed model. It leaves the weights as they were."""

    def apply(self, update: Update) -> None: ...

    def fingerprint(self) -> str:
        """A hash of the current weights."""

    def checksum(self) -> str:
        """Changes when the weights do. It may be quicker than `fingerprint`, and need not be portable."""
        return self.fingerprint()

    def trainable(self, parameters: Parameters) -> Parameters:
        """These without any frozen tensors, in a form that names the same ones on the checkpoint alone."""
        return parameters

    def stored_name(self, name: str) -> str:
        """What the checkpoint calls this parameter of `model`."""
        return name

    def predict(self, tokens: Sequence[int]) -> "np.ndarray | None":
        """[tokens, vocabulary]: the unperturbed model's log-probabilities after each token, if it can say."""
        return None

    def peaks(self) -> dict[str, int]:
        """The most memory that it has used in other processes, since this was last asked."""
        return {}

    def close(self) -> None:
        """End any processes that it started."""
        return


class LocalEngine(Engine, Protocol):
    """An engine on one machine. The workers of a machine share one master copy of the weights."""

    def publish(self) -> "Address":
        """Put the weights where other engines can follow them."""

    def follow(self, address: "Address") -> None: ...
