"""Every setting, with its type, default and allowed values. docs/configuration.md describes them for users.

Models, data and code are compared by content when a run resumes, so the settings that locate them are `free`.
"""

from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, Protocol

from esopt.config.es import ESConfig
from esopt.config.fields import free, number, one_of, positive, share, text
from esopt.config.tasks import CluesConfig, TaskConfig
from esopt.config.watching import EvalConfig, LogConfig
from esopt.errors import EsoptError

QUICKSTART_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass
class ModelConfig:
    name: str = free(text(QUICKSTART_MODEL, "folder"))  # a hub name or a folder
    revision: str | None = free(text(None))
    dtype: str = one_of("auto", "float32", "bfloat16")  # auto: bfloat16 where the device has instructions for it
    device: str = free(one_of("auto", "cpu", "cuda"))
    chat_template: str | None = free(text(None, "file or folder"))  # a Jinja file, or a model that lends its own


@dataclass
class BatchConfig:
    """How much the engine takes on at once."""

    rows: int = number(256, 1)  # the most replies that are decoded together
    cache_gb: float | None = positive(None)  # a cache to fill; None: as much as adds speed
    kernels: bool = True  # on CUDA: Triton kernels and CUDA graphs, in place of plain PyTorch
    memory_gb: float | None = positive(None)  # the most that the run may take of its device; None: all of it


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


class Schedule(Protocol):
    generations: int
    batch: int  # problems a generation


@dataclass
class Config:
    """The settings of an ES run. Another method has a subclass, with its own name, trainer and sections."""

    run_dir: str | None = free(text(None))  # None: a folder under runs/, named after the settings
    seed: int = number(0, 0)
    method: str = "es"
    engine: str = free(one_of("transformers", "vllm"))
    workers: int = free(number(1, 1, 4096))  # engines, each in a Ray actor if there are several
    skill: str = text("", "prose")  # text added to every episode's system message
    hook: str | None = text(None, "code")  # module:function, called after each generation
    model: ModelConfig = field(default_factory=ModelConfig)
    task: TaskConfig = field(default_factory=CluesConfig)
    es: ESConfig = field(default_factory=ESConfig)
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    eval: EvalConfig = free(field(default_factory=EvalConfig))
    batch: BatchConfig = free(field(default_factory=BatchConfig))
    log: LogConfig = free(field(default_factory=LogConfig))
    cluster: str | None = free(text(None))  # the address of a Ray cluster for the workers; None: this machine
    vllm: dict[str, Any] = free(field(default_factory=dict))  # arguments of vLLM's engine

    trainer: ClassVar[str] = "esopt.training.evolution:EvolutionTrainer"
    costs: ClassVar[str] = "esopt.planning.costs:evolution_costs"  # for `esopt plan`
    in_a_sweep: ClassVar[dict[str, str]] = {}  # other defaults for the new runs of a sweep, as they would be typed
    how_to_install: ClassVar[str] = ""  # what the trainer needs
    sections: ClassVar[tuple[str, ...]] = ("es",)  # that only this method reads. The first is its `schedule`.
    # The settings of format 1, by section. Never add to them: others enter a run's name only away from their defaults.
    always_in_name: ClassVar[dict[str, str]] = {
        "": "run_dir seed method engine workers skill hook",
        "model": "name revision dtype device",
        "task": "name failure_reward horizon size puzzles train eval validation static_first end_early processes "
        "timeout slow env args eval_args reward",
        "es": "population generations batch sigma sigma_end alpha noise common_sampling",
        "sampling": "max_tokens temperature top_p top_k min_p presence_penalty repetition_penalty stop thinking "
        "max_turns max_episode_tokens max_context",
        "eval": "episodes every split",
        "batch": "rows cache_gb",
        "log": "episodes tensorboard",
    }

    @property
    def schedule(self) -> Schedule:
        return getattr(self, self.sections[0])

    def in_use(self) -> dict[str, Any]:
        """As plain data, without the sections of other methods."""
        return {key: value for key, value in asdict(self).items() if key in self.sections or key not in Config.sections}

    def check(self) -> None:
        """Refuse settings that do not go together."""
        if self.method != type(self).method:
            raise EsoptError(
                f"{type(self).__name__} holds the settings of method={type(self).method}. For method={self.method}, "
                f'use configure("method={self.method}"), or that method\'s own class of settings.'
            )
        self.es.check()
