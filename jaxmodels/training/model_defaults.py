"""Opens a run's model, checks the settings against it, and fills in the defaults that depend on it."""

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.new_tokens import with_new_tokens
from jaxmodels.checkpoint.read.opening import open_blank, open_checkpoint, with_new_classes
from jaxmodels.errors import InputError
from jaxmodels.layers.projection.weight_types import QUANTIZED_TYPES
from jaxmodels.training.config.base import flag_name, refuse
from jaxmodels.training.config.objectives import SMALLEST_GROUP, GRPOConfig, SFTConfig
from jaxmodels.training.config.training import TrainingConfig
from jaxmodels.training.lora import existing_adapters
from jaxmodels.training.parts import require_part

_LEARNING_RATE_FROM_SCRATCH = 1e-3
_LARGEST_DEFAULT_GROUP = 8


def open_model(config: TrainingConfig) -> Checkpoint:
    source = config.source
    if config.weights.from_scratch and not source.adapter:  # `fit_to_model` refuses the two together.
        return open_blank(source.checkpoint, source.config, source.tokenizer)
    return open_checkpoint(source.checkpoint, source.config, source.tokenizer, source.adapter)


def fit_to_model(checkpoint: Checkpoint, config: TrainingConfig) -> tuple[Checkpoint, TrainingConfig]:
    """Returns the model with any new classes or tokens, and the config with every default filled in."""
    if config.weights.classes:
        checkpoint = with_new_classes(checkpoint, config.weights.classes)
    if checkpoint.family.with_classes and "finetune" not in checkpoint.uses:
        raise InputError(f"{checkpoint.name} is a backbone with no head. Name the classes of a new one with --classes.")
    config = _with_trained_parts(checkpoint, config)
    _check_family(checkpoint, config)
    config = _with_quant(checkpoint, config)
    config = _with_ship(checkpoint, config)
    _check_lora(config)
    if config.weights.add_tokens:
        checkpoint = _with_tokens(checkpoint, config)
    config = _with_group_size(config)
    optimizer = config.optimizer.with_defaults(learning_rate=_default_learning_rate(config))
    config = config.replace(optimizer=optimizer)
    return checkpoint, config.with_steps(config.steps) if config.steps else config


def _with_trained_parts(checkpoint: Checkpoint, config: TrainingConfig) -> TrainingConfig:
    """A model that has adapters goes on with those, at their own rank."""
    from_scratch = config.weights.from_scratch
    default_parts = checkpoint.parts_for("finetune")
    lora = config.lora
    if from_scratch:
        if checkpoint.adapter:
            raise InputError("An adapter needs its base's weights. Leave out --adapter or --from-scratch.")
        default_parts = checkpoint.parts
    elif checkpoint.has_adapters:
        default_parts, rank = existing_adapters(checkpoint)
        lora = lora.with_defaults(rank=rank)
        if lora.rank != rank:
            raise InputError(
                f"{checkpoint.name} has LoRA adapters of rank {rank}. Leave out --lora-rank to train them on. For "
                "other adapters or the weights, merge these with `export --to safetensors`, and train that."
            )
    wanted = checkpoint.parts if config.weights.parts == ("all",) else config.weights.parts
    parts = tuple(sorted(set(wanted or default_parts)))
    for part in parts:
        require_part(checkpoint, part)
    if from_scratch and set(parts) != set(checkpoint.parts):
        raise InputError(f"--from-scratch must train every part: {','.join(checkpoint.parts)}. Leave out --train.")
    return config.replace(weights=config.weights.replace(parts=parts), lora=lora)


def _check_family(checkpoint: Checkpoint, config: TrainingConfig) -> None:
    """Refuses the settings that are for another kind of model."""
    family = checkpoint.family
    objective = config.objective
    if config.batch.max_image_tokens and not family.generates:
        raise InputError(f"A {family.name} model takes pictures of one size. Leave out --max-image-tokens.")
    if (options := config.segmentation.in_use) and "segment" not in checkpoint.uses:
        flag = flag_name(options[0])
        raise InputError(f"{flag} is for segmentation, which {checkpoint.name} does not do. Leave it out.")
    if config.reconstruction.lpips and family.objective != "reconstruction":
        raise InputError(f"--lpips is for UniTok, and this is a {family.name} model. Leave it out.")
    is_sft = isinstance(objective, SFTConfig)
    if not family.generates and (not is_sft or objective.was_given("loss")):
        what = "Your own loss" if is_sft else f"--objective {objective.name}"
        raise InputError(f"{what} is for language models, and this is a {family.name} model. Leave it out.")
    balances_load = isinstance(objective, SFTConfig) and objective.load_balancing
    if balances_load and not (family.generates and checkpoint.decoder_config.experts):
        raise InputError(f"{checkpoint.name} has no experts to balance. Leave out --load-balancing.")


def _with_quant(checkpoint: Checkpoint, config: TrainingConfig) -> TrainingConfig:
    weights = config.weights
    quant = checkpoint.choose_quant(weights.quant if weights.was_given("quant") else None)
    return config.replace(weights=weights.replace(quant=quant))


def _with_ship(checkpoint: Checkpoint, config: TrainingConfig) -> TrainingConfig:
    """A run's weights were trained for its own file, so a run that starts from them keeps to that."""
    weights = config.weights
    ship = weights.ship or checkpoint.ship
    if not ship:
        return config
    if not (checkpoint.family.generates and checkpoint.family.gguf):
        raise InputError(f"--ship is for language models, and this is a {checkpoint.family.name} model. Leave it out.")
    if checkpoint.quantized_type:
        raise InputError(
            f"{checkpoint.name} is {checkpoint.quantized_type}, and --ship would round it again. "
            "Give the float model that it came from."
        )
    if weights.quant in QUANTIZED_TYPES:
        raise InputError(f"--quant {weights.quant} and --ship {ship} both round the weights. Use --quant clamp.")
    if config.lora.dropout:
        raise InputError(
            f"--ship {ship} merges the adapters, which leaves no inputs to drop. Leave out --lora-dropout."
        )
    return config.replace(weights=weights.replace(ship=ship))


def _check_lora(config: TrainingConfig) -> None:
    lora = config.lora
    quant = config.weights.quant
    if not lora.rank and (lora.targets or lora.alpha or lora.dropout):
        raise InputError("--lora-targets, --lora-dropout and --lora-alpha need --lora-rank.")
    if not lora.rank and quant in QUANTIZED_TYPES:
        raise InputError(
            f"{quant.capitalize()} weights cannot be trained. Add --lora-rank, or use --quant fake on a float model."
        )
    if lora.rank and config.weights.from_scratch:
        raise InputError("LoRA would leave the random weights of --from-scratch as they are. Give one of the two.")


def _with_tokens(checkpoint: Checkpoint, config: TrainingConfig) -> Checkpoint:
    """Under LoRA the new rows train apart from their frozen matrices, and otherwise with the rest of the decoder."""
    uses_lora = bool(config.lora.rank)
    model = with_new_tokens(checkpoint, config.weights.add_tokens, rows_apart=uses_lora)
    if not uses_lora and "decoder" not in config.weights.parts:
        raise InputError("The rows of --add-tokens are the decoder's. Add decoder to --train, or give --lora-rank.")
    return model


def _with_group_size(config: TrainingConfig) -> TrainingConfig:
    """A batch of GRPO holds whole groups, by default the largest that divide it."""
    if not isinstance(config.objective, GRPOConfig):
        return config
    batch_size = config.batch.size
    divisors = [size for size in range(SMALLEST_GROUP, _LARGEST_DEFAULT_GROUP + 1) if batch_size % size == 0]
    grpo = config.objective.with_defaults(num_generations=max(divisors, default=SMALLEST_GROUP))
    if batch_size % grpo.num_generations:
        refuse("batch_size", batch_size, f"a multiple of --num-generations, {grpo.num_generations}")
    return config.replace(objective=grpo)


def _default_learning_rate(config: TrainingConfig) -> float:
    if config.weights.from_scratch:
        return _LEARNING_RATE_FROM_SCRATCH
    return config.objective.lora_learning_rate if config.lora.rank else config.objective.full_learning_rate
