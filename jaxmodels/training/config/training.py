"""`TrainingConfig`, which holds every setting of `finetune`, and its sections."""

import contextlib
import os
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from jaxmodels.errors import InputError
from jaxmodels.files import local_path
from jaxmodels.formats.tensor import compute_dtype
from jaxmodels.layers.specs import Quant, Ship
from jaxmodels.settings import split_names
from jaxmodels.training.config.base import (
    Count,
    CountOrZero,
    Interval,
    Location,
    NameList,
    NameSet,
    NonNegative,
    OneOrSeveral,
    PathOrName,
    Positive,
    Section,
    Share,
    as_tuple,
    expects,
    flag_name,
    refuse,
    setting,
)
from jaxmodels.training.config.objectives import OBJECTIVE_CONFIGS, GRPOConfig, ObjectiveConfig, SFTConfig
from jaxmodels.training.config.other_names import our_keyword_for, pointer

_STEPS_PER_WARMUP_STEP = 20
NEED_VALIDATION = ("validate_every", "stop_early", "sample_replies", "validation_task", "validation_metric")
_GENERATE_AT_VALIDATION = ("sample_replies", "validation_task", "validation_metric")
_NOT_KEYWORDS = {"adapts_only_named", "padding"}
"""Settings that only a run's own history changes."""


class SourceConfig(Section):
    """The model that a run starts from. Its flags are those of every command."""

    checkpoint: PathOrName = setting("", keyword="ckpt")
    config: PathOrName | None = setting(None)
    tokenizer: PathOrName | None = setting(None)
    adapter: PathOrName | None = setting(None)


class WeightsConfig(Section):
    """Which weights are trained, and in what precision."""

    parts: NameSet = setting(
        (),
        "Such as decoder,vision, projector, or all.",
        keyword="train",
        shown_default="by the family",
        metavar="PARTS",
    )
    classes: NameList = setting((), "For Sapiens2: other classes, such as background,cat,dog.", metavar="NAMES")
    from_scratch: bool = setting(False, "Start from random weights. --ckpt then needs none.")
    add_tokens: NameList = setting(
        (), "New tokens, such as <date>,<total>. Their embeddings train, under LoRA too.", metavar="TOKENS"
    )
    dtype: Annotated[str, BeforeValidator(lambda dtype: compute_dtype(dtype).name)] = setting("bfloat16")
    quant: Quant = setting("clamp")
    ship: Ship | None = setting(None, "Train through the rounding of this GGUF type, which `export` then writes.")


class LoRAConfig(Section):
    """`training/lora.py` makes the adapters that these describe."""

    rank: CountOrZero = setting(
        0, "Train adapters of this rank, and not the weights.", keyword="lora_rank", shown_default=""
    )
    alpha: Positive | None = setting(
        None, "Adapters are scaled by alpha / rank.", keyword="lora_alpha", shown_default="the rank"
    )
    dropout: Share = setting(0.0, "The share of the adapters' inputs to drop.", keyword="lora_dropout")
    targets: NameSet = setting(
        (), "Such as attn or q_proj,v_proj.", keyword="lora_targets", shown_default="all projections", metavar="NAMES"
    )
    adapts_only_named: bool = setting(True)
    """Whether a projection that is fused with one of the `targets` stays as it is. False in runs before version 3."""


class BatchConfig(Section):
    size: Count = setting(8, "Sequences or pictures in a step, over all devices.", keyword="batch_size")
    sequence_length: Count | None = setting(
        None, "The tokens in a sequence.", shown_default="the longest row's, up to 2048"
    )
    pack: bool = setting(True, "Whether rows share a sequence.", shown_default="pack")
    max_image_tokens: Count | None = setting(None)
    images: CountOrZero | None = setting(
        None, "The most pictures to pack into a sequence.", shown_default="an even share"
    )
    """A row that has more stays whole."""
    clips: CountOrZero | None = setting(None, "The same for clips of sound.")
    padding: tuple[tuple[int, int], ...] = setting(())
    """For each padded batch at which a run in epochs had ended before it was extended: the sequences up to there, and
    the rows of padding. Those stay padding, so that the extension skips no sequence.
    """

    def rows_for(self, sequences: int) -> int:
        """Returns how many rows of batches hold that many sequences."""
        return sequences + sum(rows for before, rows in self.padding if before < sequences)

    def sequence_in(self, row: int) -> int | None:
        """Returns the number of the sequence in a row of the run's batches, or None for padding."""
        for before, rows in self.padding:
            if before <= row < before + rows:
                return None
            if row >= before:
                row -= rows
        return row


def _checked_optimizer(optimizer: Any) -> Any:
    import optax  # It imports JAX, which the command line's help does without.

    if not isinstance(optimizer, optax.GradientTransformation):
        raise InputError(f"`optimizer` is {optimizer!r:.80}. Give one of optax's, such as optax.adamw(1e-4).")
    return optimizer


class OptimizerConfig(Section):
    """`training/optimizer.py` builds AdamW and its schedule from these."""

    learning_rate: Positive = setting(
        SFTConfig.full_learning_rate,
        "The schedule's peak.",
        shown_default="2e-5, or 2e-4 for LoRA; for dpo and grpo a twentieth of that; 1e-3 from scratch",
    )
    schedule: Literal["cosine", "linear", "constant"] = setting("cosine", "How the rate decays after the warm-up.")
    warmup_steps: CountOrZero = setting(0, "Steps of linear warm-up.", shown_default="5% of the steps")
    weight_decay: NonNegative = setting(0.0, "AdamW's, on matrices only.")
    max_grad_norm: Annotated[float, Field(strict=True, gt=0), expects("a number above 0, or inf for no clipping")] = (
        setting(1.0, "Gradients are clipped to this global norm.")
    )
    custom: Annotated[Any, BeforeValidator(_checked_optimizer)] = setting(None, keyword="optimizer")
    """The user's own optax transformation, in place of all the above."""

    @model_validator(mode="after")
    def _custom_replaces_the_rest(self) -> Self:
        others = [name for _, name, _ in self.own_settings() if name != "custom" and self.was_given(name)]
        if self.custom and others:
            raise InputError(f"`{others[0]}` is a setting of the usual optimiser. Build it into your own `optimizer`.")
        return self


def _off_if_false(value: Any) -> Any:
    return () if value is False else value


def _weight_of_switch(value: Any) -> Any:
    return float(value) if isinstance(value, bool) else value


class SegmentationConfig(Section):
    """Meta's recipe for Sapiens2. `objectives/segmentation_options.py` reads the spellings that need the classes."""

    palette: Annotated[Any, BeforeValidator(_off_if_false)] = setting(
        (), "For masks in colour: a file that names each colour's class.", metavar="PATH"
    )
    class_weights: Annotated[Any, BeforeValidator(_off_if_false)] = setting(
        (),
        "For segmentation: meta, pairs such as background=0.1,hair=2, or a number for each class.",
        metavar="WEIGHTS",
    )
    dice: Annotated[NonNegative, BeforeValidator(_weight_of_switch)] = setting(
        0.0,
        "For segmentation: add a Dice term, of this weight or else Meta's, which is 1.",
        shown_default="",
        is_flag=False,
        flag_value=1.0,
        metavar="[WEIGHT]",
    )
    augment: Annotated[Any, BeforeValidator(_off_if_false)] = setting(
        (),
        "For segmentation: Meta's random changes, or only some of crop,blur,noise,rotate,mirror,colour.",
        is_flag=False,
        flag_value="all",
        metavar="[KINDS]",
    )

    @property
    def in_use(self) -> list[str]:
        """The keywords of the options that are switched on."""
        options = self.as_keywords() | {"dice": self.dice or ()}
        return [keyword for keyword, value in options.items() if not (isinstance(value, tuple) and not value)]


def _absolute_paths(given: Any) -> tuple[str, ...]:
    paths = given if isinstance(given, list | tuple) else [given]
    if not all(path and isinstance(path, str | os.PathLike) for path in paths):
        refuse("lpips", given, "the path of a file of weights, or a list of such paths")
    return tuple(str(local_path(path).absolute()) for path in paths)


class ReconstructionConfig(Section):
    lpips: Annotated[tuple[str, ...], BeforeValidator(_absolute_paths)] = setting(
        (),
        "For UniTok: LPIPS weights, for a perceptual term. Give it twice for VGG and the linear layers.",
        multiple=True,
        metavar="PATH",
    )


def _share_or_name(text: str) -> float | str:
    return text if text[:1].isalpha() else float(text)


def _numbers(given: Any) -> Any:
    """Takes a list, or one string with commas. What is no number stays as it is, to be refused."""
    with contextlib.suppress(TypeError, ValueError):
        return tuple(map(float, given.split(",") if isinstance(given, str) else given))
    return given


class DataConfig(Section):
    """Where the rows are. The first six have the flags of every command that reads data."""

    sources: Any = setting((), keyword="data")
    split: str | None = setting(None)
    subset: str | None = setting(None)
    columns: Any = setting(None)
    skip_bad_rows: bool = setting(False)
    workers: Count | None = setting(None)
    mix: Annotated[
        tuple[Positive, ...], BeforeValidator(_numbers), expects("a number above 0 for each --data, such as 3,1")
    ] = setting(
        (), "A weight for each --data, such as 3,1.", shown_default="every row once an epoch", metavar="WEIGHTS"
    )
    stream: bool | None = setting(
        None, "Read rows as they are needed, with no check first.", shown_default="for a large corpus"
    )
    validation_data: Annotated[Any, BeforeValidator(lambda data: None if _is_blank(data) else data)] = setting(
        None, "Rows to score during the run. Repeat it for a loss on each.", multiple=True, metavar="SOURCE"
    )
    validation_split: (
        Annotated[
            Annotated[float, Field(strict=True, gt=0, lt=1)] | str, expects("a share between 0 and 1, such as 0.05")
        ]
        | None
    ) = setting(
        None, "Hold out this share of --data, or name its split to score.", type=_share_or_name, metavar="SHARE"
    )

    @property
    def held_out_share(self) -> float | None:
        return None if isinstance(self.validation_split, str) else self.validation_split

    @property
    def validation_split_name(self) -> str | None:
        return self.validation_split if isinstance(self.validation_split, str) else None

    @model_validator(mode="after")
    def _has_one_validation_source(self) -> Self:
        if self.held_out_share and self.validation_data is not None:
            raise InputError(
                "--validation-data and a share for --validation-split are two sources. Give one of the two."
            )
        return self


def _is_blank(data: Any) -> bool:
    return isinstance(data, str | tuple) and data in ("", (), ("",))


def _profiled_steps(text: Any) -> range:
    """The steps count from 1, as in the log."""
    match = re.fullmatch(r"([1-9]\d*):(\d+)", str(text).strip())
    if not match or int(match[1]) > int(match[2]):
        refuse("profile", text, "the first and the last step to trace, from 1, as in 10:12")
    return range(int(match[1]), int(match[2]) + 1)


def _tracker_names(given: Any) -> tuple[str, ...]:
    return tuple(sorted({name for names in as_tuple(given) for name in split_names(names)}))


class JobConfig(Section):
    """How one job of a run goes about its work. A resume may change any of it."""

    out: Location = setting("")
    resume: Location | None = setting(
        None,
        "Go on with this run from its folder alone, with more --steps or --epochs or another --learning-rate if given.",
        metavar="RUN",
    )
    mesh: Any = setting(None)
    pmap: bool = setting(False)
    accumulate: Count = setting(1, "Split each batch into this many micro-batches.")
    remat: Literal["auto", "none", "matmuls", "full"] = setting(
        "auto", "What the backward pass computes again. auto keeps as much as the memory allows."
    )
    validate_every: Interval | None = setting(None, "Steps between validations.", shown_default="--save-every")
    save_every: Interval = setting(100, "Steps between checkpoints.")
    keep: Count = setting(2, "How many checkpoints to keep, beside the best.")
    profile: Annotated[range, BeforeValidator(_profiled_steps)] = setting(
        range(0), "Write a trace of these steps into the run's folder.", metavar="FIRST:LAST"
    )
    allow_changed_code: bool = setting(False, "Resume even though a reward's code has changed.")
    stop_early: CountOrZero = setting(0, "Stop after this many validations without a new lowest loss, or 0 for never.")
    sample_replies: CountOrZero = setting(0, "At each validation, show replies to this many held-out rows.")
    validation_task: str | None = setting(
        None, "At each validation, also score this task of `eval`, such as exact-match or json.", metavar="TASK"
    )
    validation_metric: OneOrSeveral = setting(
        (), "The same for a --metric of `eval`.", multiple=True, metavar="FILE.py:FUNCTION"
    )
    max_new_tokens: Count | None = setting(None, "The longest reply at a validation.")
    report_to: Annotated[tuple[Literal["wandb", "mlflow"], ...], BeforeValidator(_tracker_names)] = setting(
        (), "Send the metrics to wandb or mlflow.", multiple=True, metavar="NAME"
    )
    callbacks: Annotated[tuple[Callable[..., Any], ...], BeforeValidator(as_tuple), expects("functions of a step")] = (
        setting(())
    )
    """`api/step.py` calls them."""

    @property
    def validation_interval(self) -> int:
        return self.validate_every or self.save_every


class TrainingConfig(Section):
    """Every setting of a run. `training/model_defaults.py` fills in the defaults that depend on the model."""

    steps: Count = setting(0, "How long to train. Or give --epochs.", shown_default="")
    """With `epochs`, it is 0 until the data has been counted."""
    epochs: Positive | None = setting(None, "Passes over the data, in place of --steps.")
    seed: CountOrZero = setting(0, "For the order of the rows, and all else that is random.")

    source: SourceConfig
    weights: WeightsConfig
    lora: LoRAConfig
    batch: BatchConfig
    optimizer: OptimizerConfig
    objective: ObjectiveConfig
    segmentation: SegmentationConfig
    reconstruction: ReconstructionConfig
    data: DataConfig
    job: JobConfig

    _RECORDED: ClassVar = ("weights", "lora", "batch", "optimizer", "objective", "segmentation", "reconstruction")
    """The sections that `run.json` holds, and that a resume may not change. It knows model and data by fingerprints."""

    @classmethod
    def sections(cls, keywords: Mapping[str, Any]) -> dict[str, type[Section]]:
        return super().sections(keywords) | {"objective": _chosen_objective(keywords)}

    @classmethod
    def all_sections(cls) -> list[type[Section]]:
        """Lists this class and every section, with that of each objective."""
        nested = [section for name, section in cls.sections({}).items() if name != "objective"]
        return [cls, *nested, *OBJECTIVE_CONFIGS.values()]

    @classmethod
    def keywords(cls) -> set[str]:
        settings = (keyword for section in cls.all_sections() for keyword, _, _ in section.own_settings())
        return {"objective", *settings} - _NOT_KEYWORDS

    @classmethod
    def of(cls, **keywords: Any) -> Self:
        """Builds the config from the flags of `finetune`, spelt as Python's keywords."""
        cls.refuse_unknown(keywords)
        return cls.from_keywords(keywords)

    @classmethod
    def refuse_unknown(cls, keywords: Mapping[str, Any]) -> None:
        if unknown := sorted(keywords.keys() - cls.keywords()):
            ours = our_keyword_for(unknown[0], cls.keywords() - {"ckpt"})
            cure = f". {pointer(ours, repr(ours))}" if ours else ""
            raise TypeError(f"finetune() got an unexpected keyword argument {unknown[0]!r}{cure}")

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if bool(self.steps) == bool(self.epochs):
            raise InputError("Say how long to train with --steps or with --epochs, and give only one of the two.")
        return self

    @model_validator(mode="after")
    def _has_rows_to_validate(self) -> Self:
        has_rows = self.data.validation_data is not None or self.data.validation_split is not None
        for keyword in NEED_VALIDATION:
            if getattr(self.job, keyword) and not has_rows:
                flag = flag_name(keyword)
                raise InputError(f"{flag} needs rows to score. Add --validation-data or --validation-split.")
        return self

    def with_steps(self, steps: int) -> Self:
        """Sets the number of steps, and the default warm-up that follows from it."""
        optimizer = self.optimizer.with_defaults(warmup_steps=steps // _STEPS_PER_WARMUP_STEP)
        if optimizer.warmup_steps >= steps:
            raise InputError(f"--warmup-steps is {optimizer.warmup_steps}. Give fewer than the {steps} steps.")
        return self.replace(steps=steps, optimizer=optimizer)

    def total_sequences(self, per_epoch: int) -> int:
        """Returns how many sequences or pictures the whole run takes."""
        if self.epochs:
            return max(round(self.epochs * per_epoch), 1)
        return self.steps * self.batch.size

    @property
    def longest_reply(self) -> int | None:
        """The limit on a reply at a validation, if the run has one."""
        return self.objective.max_new_tokens if isinstance(self.objective, GRPOConfig) else self.job.max_new_tokens

    @property
    def micro_batch_size(self) -> int:
        return max(self.batch.size // self.job.accumulate, 1)

    def recorded(self) -> dict[str, Any]:
        """Returns the flat settings of `run.json`. `Objective.recorded_settings` then describes functions and files."""
        record = self.as_keywords() | _unused_objective_settings()
        for name in self._RECORDED:
            record |= getattr(self, name).as_keywords()
        return record | {
            "objective": self.objective.name,
            "validation_split": self.data.held_out_share,
            "mix": self.data.mix,
        }

    def recorded_defaults(self) -> dict[str, Any]:
        """Returns what a run had whose record lacks a setting. So a new setting's default is what runs did before."""
        defaults = _unused_objective_settings()
        for section in (self, *(getattr(self, name) for name in self._RECORDED)):
            defaults |= {keyword: field.default for keyword, _, field in section.own_settings()}
        return defaults | {"objective": SFTConfig.name, "validation_split": None, "mix": (), "adapts_only_named": False}


def _unused_objective_settings() -> dict[str, Any]:
    """A record has a key for the settings of the other objectives too."""
    fields = (found for config in OBJECTIVE_CONFIGS.values() for found in config.own_settings())
    return {keyword: () if field.default == () else None for keyword, _, field in fields}


def _chosen_objective(keywords: Mapping[str, Any]) -> type[ObjectiveConfig]:
    """Returns the section for `--objective`, and refuses the settings of any other."""
    name = keywords.get("objective") or SFTConfig.name
    if name not in OBJECTIVE_CONFIGS:
        refuse("objective", name, f"one of {', '.join(OBJECTIVE_CONFIGS)}")
    owners: dict[str, list[str]] = {}
    for config in OBJECTIVE_CONFIGS.values():
        for keyword in config.given_among(keywords):
            owners.setdefault(keyword, []).append(config.name)
    if any(keywords.get(keyword) for keyword in _GENERATE_AT_VALIDATION):
        owners.pop("max_new_tokens", None)
    for keyword, names in owners.items():
        if name not in names:
            raise InputError(
                f"{flag_name(keyword)} goes with --objective {' or '.join(names)}. Give that, or leave it out."
            )
    return OBJECTIVE_CONFIGS[name]
