"""The public `finetune`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict, Unpack

import optax
from jax.typing import DTypeLike

from jaxmodels.api.step import Step, UserCallbacks
from jaxmodels.checkpoint.sources.locate import PathLike
from jaxmodels.data.examples.palette import PaletteSource
from jaxmodels.data.rows.columns import ColumnMapping
from jaxmodels.data.sources.opening import Data
from jaxmodels.layers.specs import Quant, Ship
from jaxmodels.parallel.gpus import prepare_for_gpus
from jaxmodels.training.config.training import JobConfig
from jaxmodels.training.resuming import config_of_job
from jaxmodels.training.rollouts.rewards import RewardSource
from jaxmodels.training.state import Run
from jaxmodels.training.trainer import Trainer

_JOB_DEFAULTS = JobConfig()


class FinetuneKeywords(TypedDict, total=False):
    """Shows the settings to an editor. `training/config/` has their bounds, defaults and help."""

    epochs: float | None
    seed: int
    adapter: PathLike | None

    train: str | Sequence[str] | None
    classes: str | Sequence[str]
    from_scratch: bool
    add_tokens: str | Sequence[str]
    dtype: DTypeLike
    quant: Quant | None
    ship: Ship | None

    lora_rank: int | None
    lora_alpha: float | None
    lora_dropout: float
    lora_targets: str | Sequence[str]

    batch_size: int
    sequence_length: int | None
    pack: bool
    max_image_tokens: int | None
    images: int | None
    clips: int | None

    learning_rate: float | None
    schedule: Literal["cosine", "linear", "constant"]
    warmup_steps: int | None
    weight_decay: float
    max_grad_norm: float
    optimizer: optax.GradientTransformation | None

    objective: str
    load_balancing: float | None
    loss: Callable[..., Any] | None
    beta: float | None
    loss_type: Literal["sigmoid", "ipo"] | None
    reward: RewardSource | Sequence[RewardSource] | None
    num_generations: int | None
    max_new_tokens: int | None
    temperature: float | None
    teacher: PathLike | None

    palette: PaletteSource | None
    class_weights: str | Mapping[str, float] | Sequence[float] | None
    dice: float | bool
    augment: bool | str | Sequence[str]
    lpips: PathLike | Sequence[PathLike] | None

    split: str | None
    subset: str | None
    columns: ColumnMapping
    skip_bad_rows: bool
    workers: int | None
    mix: str | Sequence[float]
    stream: bool | None
    validation_split: float | str | None

    remat: Literal["auto", "none", "matmuls", "full"]
    validate_every: int | None
    keep: int
    profile: str | None
    allow_changed_code: bool
    resume: PathLike | None
    stop_early: int
    sample_replies: int
    validation_task: str | None
    validation_metric: RewardSource | Sequence[RewardSource]
    report_to: str | Sequence[str]
    callbacks: Callable[[Step], object] | Sequence[Callable[[Step], object]]


def finetune(
    checkpoint: PathLike | None = None,
    *,
    data: Data = None,
    out: PathLike | None = None,
    steps: int | None = None,
    validation_data: Data = None,
    save_every: int = _JOB_DEFAULTS.save_every,
    accumulate: int = _JOB_DEFAULTS.accumulate,
    mesh: str | None = None,
    pmap: bool = False,
    config: PathLike | None = None,
    tokenizer: PathLike | None = None,
    **settings: Unpack[FinetuneKeywords],
) -> Run:
    """Trains, or resumes the run in `out`. The keywords are the flags of `jaxmodels finetune`, such as `lora_rank`.

    `data` is a path, a glob, a URL or a hub id, a `datasets.Dataset`, a list of rows, or a list of any of these.
    `reward` may be functions. `loss` and `optimizer` replace the cross-entropy and AdamW with your own.
    `callbacks` are functions that get each `Step`. With `resume`, the run's folder gives the other arguments.
    """
    prepare_for_gpus()
    keywords: dict[str, Any] = {"ckpt": checkpoint, "config": config, "tokenizer": tokenizer, "out": out}
    keywords |= {"data": data, "validation_data": validation_data, "steps": steps, "mesh": mesh, **settings}
    # One that is at its default counts as left out, so that a resumed run keeps its own.
    for keyword, value in {"save_every": save_every, "accumulate": accumulate, "pmap": pmap}.items():
        if value != getattr(_JOB_DEFAULTS, keyword):
            keywords[keyword] = value
    training_config = config_of_job(keywords)
    functions = training_config.job.callbacks
    trainer = Trainer(training_config, [UserCallbacks(functions)] if functions else [])
    run = trainer.train()
    if not run.losses:
        run.add_history(trainer.folder.history())
    return run
