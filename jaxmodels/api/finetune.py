"""The public `finetune`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict, Unpack

import optax
from jax.typing import DTypeLike

from jaxmodels.checkpoint.sources.locate import PathLike
from jaxmodels.data.examples.palette import PaletteSource
from jaxmodels.data.rows.columns import ColumnMapping
from jaxmodels.data.sources.opening import Data
from jaxmodels.layers.specs import Quant
from jaxmodels.training.config.training import JobConfig, TrainingConfig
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


def finetune(
    checkpoint: PathLike,
    *,
    data: Data,
    out: PathLike,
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
    """
    training_config = TrainingConfig.of(
        ckpt=checkpoint,
        data=data,
        out=out,
        steps=steps,
        validation_data=validation_data,
        save_every=save_every,
        accumulate=accumulate,
        mesh=mesh,
        pmap=pmap,
        config=config,
        tokenizer=tokenizer,
        **settings,
    )
    return Trainer(training_config).train()
