"""The baselines' settings. This imports no torch, so that a mistake in them is reported at once."""

from dataclasses import dataclass, field
from typing import ClassVar

from esopt import Config, fields


@dataclass
class RLConfig:
    """What GRPO and PPO have in common."""

    group: int = fields.number(8, 1, 65_536)
    """The number of episodes on each problem."""
    generations: int = fields.free(fields.number(100, 1))
    """The number of rounds of rollouts and updates."""
    batch: int = fields.number(32, 1, 65_536)
    """The number of problems in each generation."""
    temperature: float = fields.positive(1.0)
    """The temperature in training. Evaluation uses `sampling.temperature`."""
    top_p: float = fields.share(1.0)
    """Replaces `sampling.top_p` in training."""
    top_k: int = fields.number(0, 0)
    """Replaces `sampling.top_k` in training."""
    min_p: float = fields.number(0.0, 0, 1)
    """Replaces `sampling.min_p` in training."""
    learning_rate: float = fields.number(1e-6, 0)
    """AdamW's learning rate, which is constant."""
    weight_decay: float = fields.number(0.0, 0)
    """AdamW's weight decay."""
    max_grad_norm: float | None = fields.positive(1.0)
    """The norm to which gradients are clipped. `null` turns clipping off."""
    clip: float = fields.share(0.2)
    """The probability ratio is clipped at this distance from 1."""
    kl: float = fields.number(1e-3, 0)
    """The weight of the KL penalty against the base model."""
    epochs: int = fields.number(1, 1)
    """The number of passes over a generation's turns."""
    minibatch: int = fields.number(512, 1)
    """The most turns in one optimiser step."""
    micro_batch_tokens: int = fields.free(fields.number(4096, 1))
    """The most tokens in one backward pass. Lower it if activations do not fit."""
    gradient_checkpointing: bool = fields.free(True)
    """Whether to recompute activations in the backward pass."""
    keep: str = fields.free(fields.one_of("evaluated", "last"))
    """Whose weights stay on disk: every `evaluated` generation's, or only the `last`."""
    keep_optimizer: bool = fields.free(True)
    """Whether a finished run keeps its optimiser state, so that it can be extended."""


@dataclass
class PPOConfig:
    gamma: float = fields.number(0.99, 0, 1)
    """The discount from one turn to the next."""
    gae_lambda: float = fields.number(0.9, 0, 1)
    """The lambda of generalised advantage estimation."""
    critic_learning_rate: float = fields.number(1e-5, 0)
    """The critic's learning rate."""


@dataclass
class EvolvingConfig:
    """Evolving-RL. It writes `rl.group` skills from each of `rl.batch` source episodes."""

    retrieved: int = fields.number(4, 1, 65_536)
    """The number of problems on which each skill is tried."""
    extractor_weight: float = fields.number(0.2, 0)
    """The weight of the extractor's advantages. At 0 it is not trained."""
    solver_weight: float = fields.number(1.0, 0)
    """The weight of the solver's advantages. At 0 it is not trained."""
    entropy_penalty: float = fields.number(0.03)
    """The weight of the entropy penalty on the extractor's tokens."""
    filter: bool = True
    """Whether a skill earns nothing if it repeats itself or has odd characters, including non-ASCII letters."""
    sample: str = fields.one_of("episode", "turn")
    """Whether the solver's loss takes an `episode` or a `turn` as one sample."""
    clip_high: float | None = fields.positive(None)
    """A separate upper clipping distance. The default is `rl.clip`."""
    beta2: float = fields.number(0.98, 0, 0.999999)
    """AdamW's decay rate for the second moment."""
    max_tokens: int = fields.number(1536, 1)
    """The most tokens that a skill may have."""
    max_transcript_tokens: int = fields.number(25_600, 16)
    """A longer episode is shortened before the extractor reads it."""
    instructions: str | None = fields.text(None, "prose")
    """A system message for the extractor, in place of the built-in one."""
    prefix: str = fields.text("", "prose")
    """Text with which the extractor's reply begins."""
    embedder: str = fields.text("sentence-transformers/all-MiniLM-L6-v2")
    """The sentence embedding model that retrieves similar problems."""
    pooling: str = fields.one_of("mean", "last")
    """How the embedder pools its tokens, `mean` or `last`."""
    pool: int = fields.number(1024, 1, 1_000_000)
    """The number of problems to retrieve from, if the task generates them without end."""


@dataclass
class GradientSettings(Config):
    """What any method on `GradientTrainer` needs."""

    rl: RLConfig = field(default_factory=RLConfig)

    networks: ClassVar[int] = 1  # that are trained
    costs = f"{__package__}.costs:gradient_costs"
    in_a_sweep: ClassVar[dict[str, str]] = {"rl.keep": "last", "rl.keep_optimizer": "false"}
    how_to_install = "Install esopt with its baselines extra. In a clone: pip install '.[baselines]'"
    sections: ClassVar[tuple[str, ...]] = ("rl",)
    always_in_name = Config.always_in_name | {
        "rl": "group generations batch temperature top_p top_k min_p learning_rate weight_decay max_grad_norm clip kl "
        "epochs minibatch micro_batch_tokens gradient_checkpointing keep",
        "ppo": "gamma gae_lambda critic_learning_rate",
        "evolving": "retrieved extractor_weight solver_weight entropy_penalty filter sample clip_high beta2 max_tokens "
        "max_transcript_tokens instructions prefix embedder pooling pool",
    }

    @property
    def episodes_a_problem(self) -> int:
        return self.rl.group


@dataclass
class GRPOSettings(GradientSettings):
    method: str = "grpo"

    trainer = f"{__package__}.trainer:GRPOTrainer"


@dataclass
class PPOSettings(GradientSettings):
    method: str = "ppo"
    ppo: PPOConfig = field(default_factory=PPOConfig)

    trainer = f"{__package__}.trainer:PPOTrainer"
    sections = ("rl", "ppo")
    networks = 2


@dataclass
class EvolvingRLSettings(GradientSettings):
    method: str = "evolving_rl"
    evolving: EvolvingConfig = field(default_factory=EvolvingConfig)

    trainer = f"{__package__}.evolving.trainer:EvolvingTrainer"
    sections = ("rl", "evolving")

    @property
    def episodes_a_problem(self) -> int:
        return self.rl.group * self.evolving.retrieved
