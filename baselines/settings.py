"""The baselines' settings. This imports no torch, so that a mistake in them is reported at once."""

from dataclasses import dataclass, field
from typing import ClassVar

from esopt import Config, fields


@dataclass
class RLConfig:
    """What GRPO and PPO have in common."""

    group: int = fields.number(8, 1, 65_536)  # episodes on each problem
    generations: int = fields.free(fields.number(100, 1))
    batch: int = fields.number(32, 1, 65_536)  # problems a generation
    temperature: float = fields.positive(1.0)  # in training, these four replace those of `sampling`
    top_p: float = fields.share(1.0)
    top_k: int = fields.number(0, 0)
    min_p: float = fields.number(0.0, 0, 1)
    learning_rate: float = fields.number(1e-6, 0)
    weight_decay: float = fields.number(0.0, 0)
    max_grad_norm: float | None = fields.positive(1.0)  # None: no clipping
    clip: float = fields.share(0.2)  # of the probability ratio, on either side of 1
    kl: float = fields.number(1e-3, 0)  # the weight of the divergence from the base model
    epochs: int = fields.number(1, 1)  # passes over a generation's turns
    minibatch: int = fields.number(512, 1)  # turns an optimiser step
    micro_batch_tokens: int = fields.free(fields.number(4096, 1))  # tokens a backward pass, with padding
    gradient_checkpointing: bool = fields.free(True)
    keep: str = fields.free(fields.one_of("evaluated", "last"))  # the generations whose weights stay on disk
    keep_optimizer: bool = fields.free(True)  # after the last generation, so that the run can be extended


@dataclass
class PPOConfig:
    gamma: float = fields.number(0.99, 0, 1)  # the discount from one turn to the next
    gae_lambda: float = fields.number(0.9, 0, 1)
    critic_learning_rate: float = fields.number(1e-5, 0)


@dataclass
class EvolvingConfig:
    """Evolving-RL. It writes `rl.group` skills from each of `rl.batch` source episodes."""

    retrieved: int = fields.number(4, 1, 65_536)  # problems on which each skill is tried
    extractor_weight: float = fields.number(0.2, 0)  # of that role's advantages; 0: the role is not trained
    solver_weight: float = fields.number(1.0, 0)
    entropy_penalty: float = fields.number(0.03)  # on the extractor's tokens
    filter: bool = True  # a skill with odd characters or loops earns nothing
    sample: str = fields.one_of("episode", "turn")  # what one of the solver's samples is
    clip_high: float | None = fields.positive(None)  # of the probability ratio, above 1; None: `rl.clip`
    beta2: float = fields.number(0.98, 0, 0.999999)  # of AdamW
    max_tokens: int = fields.number(1536, 1)  # of a skill
    max_transcript_tokens: int = fields.number(25_600, 16)  # that the extractor reads
    instructions: str | None = fields.text(None, "prose")  # for the extractor, in place of ours
    prefix: str = fields.text("", "prose")  # begins the extractor's reply
    embedder: str = fields.text("sentence-transformers/all-MiniLM-L6-v2")  # a hub name or a folder
    pooling: str = fields.one_of("mean", "last")  # the embedder's
    pool: int = fields.number(1024, 1, 1_000_000)  # problems to retrieve from, where a task has no end of them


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
