"""Every setting, with its type, default and allowed values. docs/settings.md is generated from their docstrings.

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
    name: str = free(text(QUICKSTART_MODEL, "folder"))
    """The hub name or folder of a model or a PEFT adapter."""
    revision: str | None = free(text(None))
    """The hub revision to load. A run stays with the commit on which it began."""
    dtype: str = one_of("auto", "float32", "bfloat16")
    """`float32` or `bfloat16`. `auto` chooses bfloat16 on GPUs, and on CPUs with AVX-512 BF16 or AMX."""
    device: str = free(one_of("auto", "cpu", "cuda"))
    """`cpu` or `cuda`. `auto` uses a GPU if there is one."""
    chat_template: str | None = free(text(None, "file or folder"))
    """A Jinja file, or another model, that supplies the chat template."""


@dataclass
class BatchConfig:
    """How much the engine takes on at once."""

    rows: int = number(256, 1)
    """The most replies that are decoded together."""
    cache_gb: float | None = positive(None)
    """The size of the KV cache. By default the engine takes only as much as adds speed."""
    kernels: bool = True
    """Whether to use Triton kernels and CUDA graphs on a GPU. They need a C compiler."""
    memory_gb: float | None = positive(None)
    """The most memory that the run may take on its device."""


@dataclass
class SamplingConfig:
    max_tokens: int = number(512, 1)
    """The most tokens that one reply may have."""
    temperature: float = number(0.7, 0)
    """The sampling temperature. 0 is greedy decoding."""
    top_p: float = share(0.8)
    """The threshold for nucleus sampling. 1 turns it off."""
    top_k: int = number(20, 0)
    """The number of likeliest tokens to sample from. 0 turns it off."""
    min_p: float = number(0.0, 0, 1)
    """The threshold for min-p sampling, applied after top-k and top-p."""
    presence_penalty: float = number(0.0)
    """The presence penalty. As in the paper, it covers both the prompt and the reply."""
    repetition_penalty: float = positive(1.0)
    """The repetition penalty, which also covers both the prompt and the reply."""
    stop: list[str] = field(
        default_factory=list, metadata={"allowed": all, "requirement": "a list of non-empty strings"}
    )
    """Strings that end a reply."""
    thinking: bool = False
    """The chat template's `enable_thinking`."""
    max_turns: int | None = number(None, 1)
    """An episode ends after this many turns, and keeps its reward so far."""
    max_episode_tokens: int | None = number(None, 1)
    """An episode ends after this many generated tokens, and keeps its reward so far."""
    max_context: int | None = number(None, 2)
    """A longer prompt fails its episode. The default is the model's context length."""


class Schedule(Protocol):
    generations: int
    batch: int  # problems a generation


@dataclass
class Config:
    """The settings of an ES run. Another method has a subclass, with its own name, trainer and sections."""

    run_dir: str | None = free(text(None))
    """The run's directory. By default it is under `runs/`, and is named after the settings."""
    seed: int = number(0, 0)
    """The seed for the noise, the order of training problems, and sampling."""
    method: str = "es"
    """The training method: `es`, one of the baselines, or a method of your own."""
    engine: str = free(one_of("transformers", "vllm"))
    """The inference engine, `transformers` or `vllm`."""
    workers: int = free(number(1, 1, 4096))
    """The number of engines. If there are several, each is a Ray actor on its own GPU."""
    skill: str = text("", "prose")
    """Text that is added to the system message of every episode."""
    hook: str | None = text(None, "code")
    """A function to call after each generation, given as `module:function`."""
    model: ModelConfig = field(default_factory=ModelConfig)
    task: TaskConfig = field(default_factory=CluesConfig)
    es: ESConfig = field(default_factory=ESConfig)
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    eval: EvalConfig = free(field(default_factory=EvalConfig))
    batch: BatchConfig = free(field(default_factory=BatchConfig))
    log: LogConfig = free(field(default_factory=LogConfig))
    cluster: str | None = free(text(None))
    """The address of a Ray cluster for the workers, or `auto`. By default they run on this machine."""
    vllm: dict[str, Any] = free(field(default_factory=dict))
    """Arguments for vLLM's engine, given as `vllm.NAME=value`."""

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
