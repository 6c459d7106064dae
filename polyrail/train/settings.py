"""A run's settings: the flags of `polyrail train`, and the keys of its JSON or YAML file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, Self

from polyrail import EngineOptions
from polyrail.checks import Checks
from polyrail.core.distributed.topology import launched_ranks
from polyrail.errors import OptionError

Kind = Literal["sft", "dpo", "pretrain", "grpo"]

REQUIRED = ("model", "data", "output_dir")
PLACEMENT = ("device", "device_ids", "threads", "dp", "fsdp", "tp", "pp")
NOT_STORED = ("output_dir", "resume", "overwrite", *PLACEMENT)
"""settings.json leaves these out, since a run may resume in another folder or on other devices."""
MINIMUMS = dict.fromkeys(("seed", "warmup_steps", "lora_rank"), 0) | {
    "max_length": 4,
    "num_generations": 2,
}
"""The minimum of every other integer setting is 1."""
MAXIMUM = 2**31

ONLY_FOR = {"from_scratch": "pretrain", "reward": "grpo", "num_generations": "grpo"}
ONLY_FOR |= dict.fromkeys(
    ("max_tokens", "temperature", "kl_beta", "num_iterations", "clip_epsilon"), "grpo"
)

check = Checks(OptionError)


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str = ""
    """The model to train: a folder, or its name on the hub, which may end in @REVISION."""
    data: str = ""
    """The training data: a file, or a folder with train.jsonl and optionally dev.jsonl."""
    output_dir: str = ""
    """A new or empty folder, for the result, its checkpoints and its metrics."""
    eval_data: str | None = None
    """The evaluation data, in the same format as the training data."""
    columns: str | None = None
    """The data's names for columns, where they differ, as in prompt=content,completion=summary."""
    resume: bool = False
    """Continue from the last checkpoint in output_dir, with that run's settings as defaults."""
    overwrite: bool = False
    """Delete the run in output_dir, and start again."""
    from_scratch: bool = False
    """For pretrain: start from random weights. Only the model's config and tokenizer are read."""

    max_length: int | None = None
    """Maximum tokens in a sequence. By default 2,048, or the model's context if that is less."""
    chat_template: bool = True
    """Format prompts and answers with the model's chat template, if it has one."""
    parse_control_tokens: bool = False
    """Let a user's, system's or tool's text spell control tokens, as the engine option does."""
    epochs: int | None = None
    """The number of passes over the data. By default, one."""
    max_steps: int | None = None
    """The number of optimiser steps. Give this or epochs."""
    batch_size: int = 8
    """The global batch size: the number of examples in a batch, summed over all ranks."""
    gradient_accumulation_steps: int = 1
    """The number of batches whose gradients are summed for one optimiser step."""
    micro_batch_tokens: int = 2048
    """Maximum tokens in a rank's forward pass. It bounds memory and does not change results."""

    learning_rate: float | None = None
    """AdamW's peak learning rate. By default 2e-5, or 2e-4 with LoRA; a tenth for dpo and grpo."""
    min_learning_rate: float = 0
    """The learning rate at the end of the decay."""
    warmup_steps: int = 0
    """The number of steps over which the learning rate rises linearly to its peak."""
    lr_scheduler: Literal["cosine", "linear", "constant"] = "cosine"
    """How the learning rate decays after the warm-up."""
    weight_decay: float = 0
    """AdamW's weight decay. It applies to matrices, and not to norms or biases."""
    max_grad_norm: float = 1
    """Clip the gradient to this norm. 0 turns clipping off."""
    dpo_beta: float = 0.1
    """For dpo: a higher beta keeps the model closer to the one that the run started from."""
    seed: int = 0
    """The random seed for shuffling the data and for initialising new weights."""

    reward: Sequence[str] = ()
    """For grpo: FILE.py:FUNCTION, exact_answer or valid_json. Several are added up."""
    reward_weights: Sequence[float] = ()
    """A factor for each reward. By default, each is 1."""
    num_generations: int = 8
    """For grpo: the answers to sample for each prompt. batch_size counts the prompts."""
    max_tokens: int = 256
    """For grpo: the most tokens in an answer."""
    temperature: float = 1
    """For grpo: the temperature that answers are sampled at."""
    kl_beta: float = 0
    """For grpo: the weight of the KL divergence from the model that the run started from."""
    num_iterations: int = 1
    """For grpo: the optimiser's updates for each step's samples."""
    clip_epsilon: float = 0.2
    """For grpo: how far a token's probability may move in a step and still get a gradient."""

    lora_rank: int = 0
    """Train a LoRA adapter of this rank. By default, every weight is trained."""
    lora_alpha: float | None = None
    """The adapter is scaled by alpha / rank. By default, twice the rank."""
    lora_targets: Sequence[str] = ()
    """Layers to adapt, as in q_proj,v_proj. By default, all but the head, experts and routers."""

    eval_steps: int | None = None
    """The number of steps between evaluations. A run also evaluates at its start and its end."""
    save_steps: int = 500
    """The number of steps between checkpoints. A run also saves at its end."""
    keep_checkpoints: int = 2
    """The number of checkpoints to keep. Older ones are deleted."""

    device: str = "auto"
    """Where to run: auto, or a name that `polyrail devices` lists."""
    dtype: str = "auto"
    """float32, or bfloat16 with float32 master weights. auto is bfloat16 on accelerators."""
    recompute: bool = False
    """Gradient checkpointing: recompute activations, for less memory and a third more work."""
    dp: int | None = None
    """Data-parallel size: the number of replicas. By default 1, or all that a launcher allows."""
    fsdp: int = 1
    """FSDP size: the number of ranks that shard the weights, gradients and optimiser state."""
    tp: int = 1
    """Tensor-parallel size: the number of ranks that each hold a slice of every layer."""
    pp: int = 1
    """Pipeline-parallel size: the number of stages, each of which holds consecutive layers."""
    device_ids: Sequence[int] = ()
    """The indices of the visible accelerators to use, one for each rank on this host."""
    threads: int | None = None
    """CPU threads for each rank. By default, the ranks divide the available cores."""
    hub: Literal["huggingface", "modelscope"] = "huggingface"
    """The hub to download the model from, if it is not a local folder."""

    @classmethod
    def named(cls, given: Mapping[str, Any]) -> Self:
        """Like the constructor, but an unknown name is an `OptionError` and None is the default."""
        for name in given:
            check.choice("setting", str(name), [field.name for field in fields(cls)])
        return cls(**{name: value for name, value in given.items() if value is not None})

    def __post_init__(self) -> None:
        for field in fields(self):
            _check_type(field.name, field.type, getattr(self, field.name))
        for name in REQUIRED:
            if not getattr(self, name):
                raise OptionError(f"Give --{name.replace('_', '-')}, or {name} in a config file.")
        for one, other in (
            ("epochs", "max_steps"),
            ("resume", "overwrite"),
            ("from_scratch", "lora_rank"),
        ):
            if getattr(self, one) and getattr(self, other):
                raise OptionError(f"Give {one} or {other}, not both.")
        for name in ("learning_rate", "lora_alpha", "dpo_beta", "temperature", "clip_epsilon"):
            if getattr(self, name) == 0:
                raise OptionError(f"{name} must be above 0.")
        check.choice("lr_scheduler", self.lr_scheduler, ("cosine", "linear", "constant"))
        object.__setattr__(self, "lora_targets", _names(self.lora_targets))
        if not self.lora_rank and (self.lora_targets or self.lora_alpha):
            raise OptionError("lora_targets and lora_alpha need a lora_rank. Give one, such as 16.")
        self._check_rewards()
        if self.engine.dtype == "float16":
            raise OptionError("Gradients underflow in float16. Use bfloat16 or float32.")
        if launched_ranks() not in (1, self.engine.ranks):
            raise OptionError(
                f"The launcher started {launched_ranks()} ranks, and dp x fsdp x tp x pp is "
                f"{self.engine.ranks}. Make them equal."
            )

    def check_for(self, kind: Kind) -> None:
        """Refuses a setting that this kind of run would ignore."""
        for field in fields(self):
            only_for = ONLY_FOR.get(field.name, kind)
            if only_for != kind and getattr(self, field.name) != field.default:
                raise OptionError(f"{field.name} is for {only_for}, and not for {kind}.")
        if kind == "grpo" and not self.reward:
            raise OptionError("Give --reward: FILE.py:FUNCTION, exact_answer or valid_json.")
        if kind == "grpo" and self.dpo_beta != Settings.dpo_beta:
            raise OptionError("dpo_beta is for dpo. The weight of grpo's KL term is kl_beta.")

    def _check_rewards(self) -> None:
        for name, kind in (("reward", str), ("reward_weights", int | float)):
            given = getattr(self, name)
            listed = given if isinstance(given, list | tuple) else [given]
            if not all(isinstance(one, kind) for one in listed):
                raise OptionError(f"{name} cannot be {given!r:.60}.")
            object.__setattr__(self, name, tuple(listed))
        for weight in self.reward_weights:
            check.number("Each of reward_weights", weight, -MAXIMUM, MAXIMUM)
        if len(self.reward_weights) not in (0, len(self.reward)):
            raise OptionError(
                f"reward_weights needs a factor for each of {len(self.reward)} rewards."
            )

    @property
    def replicas(self) -> int:
        return self.dp or max(1, launched_ranks() // (self.fsdp * self.tp * self.pp))

    @property
    def engine(self) -> EngineOptions:
        """The settings that inference shares, as `EngineOptions`, which validates them."""
        shared = ("device", "dtype", "device_ids", "threads", "hub", "tp", "pp")
        options = {name: getattr(self, name) for name in shared}
        return EngineOptions(dp=self.replicas * self.fsdp, **options)

    @property
    def examples_per_step(self) -> int:
        return self.batch_size * self.gradient_accumulation_steps

    @property
    def alpha(self) -> float:
        return self.lora_alpha or 2 * self.lora_rank

    def peak_rate(self, kind: Kind) -> float:
        default = (2e-4 if self.lora_rank else 2e-5) / (10 if kind in ("dpo", "grpo") else 1)
        if self.min_learning_rate > (peak := self.learning_rate or default):
            raise OptionError(f"min_learning_rate is above the learning_rate, {peak:g}. Lower it.")
        return peak


def _check_type(name: str, hint: object, value: object) -> None:
    if hint in (int, int | None):
        check.integer(name, value, low=MINIMUMS.get(name, 1))
        check.number(name, value, 0, MAXIMUM)
    elif hint in (float, float | None):
        check.number(name, value, 0, MAXIMUM)
    elif hint is bool:
        check.flag(name, value)
    elif hint in (str, str | None) and not isinstance(value, str | None):
        raise OptionError(f"{name} must be a string, not {value!r:.60}.")


def _names(given: object) -> tuple[str, ...]:
    listed = [given] if isinstance(given, str) else given
    if not isinstance(listed, list | tuple) or not all(isinstance(one, str) for one in listed):
        raise OptionError(f"lora_targets must be names such as q_proj,v_proj, not {given!r:.60}.")
    return tuple(
        sorted({name.strip() for one in listed for name in one.split(",")} - {"", "all-linear"})
    )
