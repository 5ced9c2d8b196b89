"""Every setting, with its type, default and allowed values. docs/configuration.md describes them for users."""

from dataclasses import asdict, dataclass, field
from typing import Any

from esopt.config.es import ESConfig
from esopt.config.fields import number, one_of, positive, share

QUICKSTART_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_REWARD = 1e100  # in size, so that no sum or square of rewards overflows


@dataclass
class ModelConfig:
    name: str = QUICKSTART_MODEL  # a hub name or a folder
    revision: str | None = None
    dtype: str = one_of("auto", "float32", "bfloat16")  # auto: bfloat16 on CUDA, float32 on a CPU
    device: str = one_of("auto", "cpu", "cuda")


@dataclass
class BatchConfig:
    """How much the engine takes on at once."""

    rows: int = number(256, 1)  # replies decoded together
    cache_gb: float | None = positive(None)  # None: fit the memory there is
    kernels: bool = True  # on CUDA: Triton kernels and CUDA graphs, in place of plain PyTorch


@dataclass
class RLConfig:
    """What GRPO and PPO have in common."""

    group: int = number(8, 1, 65_536)  # episodes on each problem
    generations: int = number(100, 1)
    batch: int = number(32, 1, 65_536)  # problems a generation
    temperature: float = positive(1.0)  # in training, these four replace those of `sampling`
    top_p: float = share(1.0)
    top_k: int = number(0, 0)
    min_p: float = number(0.0, 0, 1)
    learning_rate: float = number(1e-6, 0)
    weight_decay: float = number(0.0, 0)
    max_grad_norm: float | None = positive(1.0)  # None: no clipping
    clip: float = share(0.2)  # of the probability ratio, on either side of 1
    kl: float = number(1e-3, 0)  # the weight of the divergence from the base model
    epochs: int = number(1, 1)  # passes over a generation's turns
    minibatch: int = number(512, 1)  # turns an optimiser step
    micro_batch_tokens: int = number(4096, 1)  # tokens a backward pass, with padding
    gradient_checkpointing: bool = True
    keep: str = one_of("evaluated", "last")  # the generations whose weights stay on disk


@dataclass
class PPOConfig:
    gamma: float = number(0.99, 0, 1)  # the discount from one turn to the next
    gae_lambda: float = number(0.9, 0, 1)
    critic_learning_rate: float = number(1e-5, 0)


@dataclass
class EvolvingConfig:
    """Evolving-RL. It writes `rl.group` skills from each of `rl.batch` source episodes."""

    retrieved: int = number(4, 1, 65_536)  # problems on which each skill is tried
    extractor_weight: float = number(0.2, 0)  # of that role's advantages; 0: the role is not trained
    solver_weight: float = number(1.0, 0)
    entropy_penalty: float = number(0.03)  # on the extractor's tokens
    filter: bool = True  # a skill with odd characters or loops earns nothing
    sample: str = one_of("episode", "turn")  # what one of the solver's samples is
    clip_high: float | None = positive(None)  # of the probability ratio, above 1; None: `rl.clip`
    beta2: float = number(0.98, 0, 0.999999)  # of AdamW
    max_tokens: int = number(1536, 1)  # of a skill
    max_transcript_tokens: int = number(25_600, 16)  # that the extractor reads
    instructions: str | None = None  # for the extractor, in place of ours
    prefix: str = ""  # begins the extractor's reply
    embedder: str = "sentence-transformers/all-MiniLM-L6-v2"  # a hub name or a folder
    pooling: str = one_of("mean", "last")  # the embedder's
    pool: int = number(1024, 1, 1_000_000)  # problems to retrieve from, where a task has no end of them


# The sections that each method reads. The first has its `generations` and `batch`.
METHODS = {"es": ("es",), "grpo": ("rl",), "ppo": ("rl", "ppo"), "evolving_rl": ("rl", "evolving")}


def is_read_by(method: str, key: str) -> bool:
    """False for a key in another method's section."""
    section = key.partition(".")[0]
    return section in METHODS[method] or not any(section in sections for sections in METHODS.values())


@dataclass
class SamplingConfig:
    max_tokens: int = number(512, 1)  # of one reply
    temperature: float = number(0.7, 0)  # 0: greedy
    top_p: float = share(0.8)
    top_k: int = number(20, 0)  # 0: off
    min_p: float = number(0.0, 0, 1)
    presence_penalty: float = number(0.0)
    repetition_penalty: float = positive(1.0)
    stop: list[str] = field(
        default_factory=list, metadata={"allowed": all, "requirement": "a list of non-empty strings"}
    )
    thinking: bool = False
    max_turns: int | None = number(None, 1)
    max_episode_tokens: int | None = number(None, 1)  # of all the replies of an episode
    max_context: int | None = number(None, 2)  # None: the model's


@dataclass
class EvalConfig:
    episodes: int | None = number(None, 1, 1_000_000)  # None: each problem once, or 256 if they are endless
    every: int = number(10, 0)  # 0: only before and after training
    split: str = one_of("eval", "validation")


@dataclass
class LogConfig:
    episodes: int = number(4, -1)  # kept from each generation and evaluation; -1: all, unabridged
    tensorboard: bool = False


@dataclass
class TaskConfig:
    name: str = ""
    failure_reward: float | None = number(None, -MAX_REWARD, MAX_REWARD)  # None: 0, or a batch's lowest if negative


@dataclass
class CluesConfig(TaskConfig):
    name: str = "clues"
    horizon: int = number(3, 1, 10_000)  # clues an episode


@dataclass
class SudokuConfig(TaskConfig):
    name: str = "sudoku"
    horizon: int = number(5, 1, 81)  # blank cells
    size: int = one_of(9, 6, 4)
    puzzles: int = number(32, 1, 100_000)  # generated for each split
    train: str | None = None  # JSONL files that replace the generated splits
    eval: str | None = None
    validation: str | None = None
    static_first: bool = False  # the puzzle before the feedback, so that more of the prompt is reused
    end_early: bool = False  # stop a game that can no longer be won


@dataclass
class UserCodeConfig(TaskConfig):
    """A task that runs the user's code, in worker processes."""

    processes: int | None = number(None, 1, 1024)  # None: one a core, from 8 to 16
    timeout: float = positive(60.0)  # seconds for one reset or step
    slow: bool = False  # take steps as they finish: more overlap, but batches then depend on timing


@dataclass
class GymConfig(UserCodeConfig):
    name: str = "gym"
    env: str = ""  # module:Class or file.py:Class
    args: dict[str, Any] = field(default_factory=dict)
    eval_args: dict[str, Any] = field(default_factory=dict)
    horizon: int = number(100, 1)  # most turns an episode


@dataclass
class PromptsConfig(UserCodeConfig):
    name: str = "prompts"
    train: str | None = None
    eval: str | None = None
    validation: str | None = None  # None: the rows that are held out
    held_out: float | None = number(None, 0, 0.5)  # share of the training rows; None: 0.1 without `validation`
    reward: str = ""  # module:function or file.py:function

    @property
    def held_out_share(self) -> float:
        return self.held_out if self.held_out is not None else 0.0 if self.validation else 0.1


@dataclass
class CustomConfig(UserCodeConfig):
    name: str = "custom"
    env: str = ""  # module:Class, a subclass of Task, which is given these settings
    args: dict[str, Any] = field(default_factory=dict)
    train: str | None = None  # files, for a task that reads them
    eval: str | None = None
    validation: str | None = None


TASKS: dict[str, type[TaskConfig]] = {
    task.name: task for task in (CluesConfig, SudokuConfig, GymConfig, PromptsConfig, CustomConfig)
}


@dataclass
class Config:
    run_dir: str | None = None  # None: a folder under runs/, named after the settings
    seed: int = number(0, 0)
    method: str = one_of(*METHODS)
    engine: str = one_of("transformers", "vllm")
    workers: int = number(1, 1, 4096)  # engines, each in a Ray actor if there are several
    skill: str = ""  # text added to every episode's system message
    hook: str | None = None  # module:function, called after each generation
    model: ModelConfig = field(default_factory=ModelConfig)
    task: TaskConfig = field(default_factory=CluesConfig)
    es: ESConfig = field(default_factory=ESConfig)
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    batch: BatchConfig = field(default_factory=BatchConfig)
    log: LogConfig = field(default_factory=LogConfig)
    rl: RLConfig = field(default_factory=RLConfig)
    ppo: PPOConfig = field(default_factory=PPOConfig)
    evolving: EvolvingConfig = field(default_factory=EvolvingConfig)
    cluster: str | None = None  # the address of a Ray cluster for the workers; None: this machine
    vllm: dict[str, Any] = field(default_factory=dict)  # arguments of vLLM's engine

    @property
    def sections(self) -> tuple[str, ...]:
        return METHODS[self.method]

    @property
    def schedule(self) -> ESConfig | RLConfig:
        return getattr(self, self.sections[0])

    def in_use(self) -> dict[str, Any]:
        """As plain data, without the sections of other methods."""
        return {key: value for key, value in asdict(self).items() if is_read_by(self.method, key)}


# The preset of `clues` on the default model, sized for five minutes on two cores.
QUICKSTART: dict[str, Any] = {
    "es.population": 16,
    "es.generations": 26,
    "es.batch": 2,
    "es.sigma": 5.5e-3,
    "es.sigma_end": "${es.sigma}",
    "es.alpha": 8.5e-3,
    "rl.group": 8,
    "rl.generations": 10,
    "rl.batch": 2,
    "rl.learning_rate": 1e-5,
    "sampling.max_tokens": 4,
    "sampling.temperature": 0.0,
    "eval.every": 0,
}
