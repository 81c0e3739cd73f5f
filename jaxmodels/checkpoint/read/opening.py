"""Opens whatever `--ckpt` names, without JAX: a model, a run on its base, or a PEFT adapter on its base."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.peft.apply import with_adapter
from jaxmodels.checkpoint.read.peft.contents import Adapter
from jaxmodels.checkpoint.read.peft.folder import holds_adapter, holds_model, read_adapter, with_sidecars_of
from jaxmodels.checkpoint.read.recognition import blank_model, recognise
from jaxmodels.checkpoint.read.user_heads import split_user_heads
from jaxmodels.checkpoint.read.vocabulary import with_room_for_tokens
from jaxmodels.checkpoint.sidecars import Sidecars
from jaxmodels.checkpoint.sources.catalogue import earlier_editions, releases
from jaxmodels.checkpoint.sources.locate import Location, PathLike, local_copy, locate
from jaxmodels.errors import InputError
from jaxmodels.formats import RUN_FILE
from jaxmodels.formats.tensor import TensorSet
from jaxmodels.models.tables.extras import with_extras
from jaxmodels.settings import Settings

BASE_PREFIX = "base/"


def open_checkpoint(
    checkpoint: PathLike,
    config: PathLike | Settings | None = None,
    tokenizer: PathLike | None = None,
    adapter: PathLike | None = None,
    *,
    weights: bool = True,
    tower: str | None = None,
) -> Checkpoint:
    """Reads the small files and the tensors' headers. With a `tower`, the other parts' shards may be left out."""
    name = str(checkpoint)
    location = locate(checkpoint, weights=weights)
    if not (adapter or holds_adapter(location)):
        return _open_model(name, location, config, tokenizer, weights, tower)
    adapter_location = locate(adapter, weights=True) if adapter else location
    peft_adapter = read_adapter(adapter_location)  # A refusal must come before the base is downloaded.
    if holds_adapter(location) and location.origin != adapter_location.origin:
        raise InputError(f"{name} has a PEFT adapter already. Give its base as --ckpt, or leave out --adapter.")
    if holds_adapter(location) and not holds_model(location):
        name, location = _base_of(peft_adapter, weights)
    base = _open_model(name, location, config, tokenizer, weights, None)
    return replace(_adapted(base, peft_adapter, adapter_location, tokenizer), name=str(checkpoint))


def open_base(run: Settings, config: Settings, *, weights: bool) -> Checkpoint:
    """Opens the model that the run with this record and config began with."""
    adapter = run.values.get("adapter")
    config = run.section("base_config") or config
    base = open_checkpoint(run.text("base"), config, None, adapter, weights=weights)
    if weights and final_steps(base.run) and not base.is_base_of(run):
        # An older record names a run and no step, and that run has been extended since.
        names = (f"{base.origin}/checkpoints/{step}" for step in sorted(final_steps(base.run)))
        steps = (open_checkpoint(name, config, None, adapter) for name in names)
        return next((step for step in steps if step.is_base_of(run)), base)
    return edition_for(run, base)


def final_steps(run: Settings) -> set[int]:
    """Returns the steps at which a run had finished before it was extended."""
    extensions = run.values.get("extensions", [])
    return {extension["step"] for extension in extensions if extension["step"] == extension["before"]["steps"]}


def edition_for(run: Settings, model: Checkpoint) -> Checkpoint:
    """Returns the model, or if the run began with an earlier edition of that bundled model, then that edition."""
    folders = earlier_editions(model.sidecars.folder)
    if not folders or model.is_base_of(run):
        return model
    has_bundled_config = model.settings.values == Settings.read(model.sidecars.folder / "config.json").values
    open_edition = open_blank if model.stored.format == "blank" else open_checkpoint
    config = None if has_bundled_config else model.settings
    editions = (open_edition(folder, config, model.sidecars.tokenizer) for folder in folders)
    return next((edition for edition in editions if edition.is_base_of(run)), model)


def open_blank(
    checkpoint: PathLike, config: PathLike | Settings | None = None, tokenizer: PathLike | None = None
) -> Checkpoint:
    """Opens the whole model that a config describes, with no values. The folder need hold no weights."""
    location = locate(checkpoint, weights=False)
    if holds_adapter(location):
        raise InputError(
            f"{checkpoint} holds a PEFT adapter, which needs its base's weights. Leave out --from-scratch."
        )
    sidecars, settings = _sidecars_and_settings(location, config, tokenizer)
    if "model_type" not in settings:
        settings = open_checkpoint(checkpoint, config, tokenizer, weights=False).settings
    return blank_model(str(checkpoint), sidecars, settings, location.origin)


def open_without_weights(
    checkpoint: str, config: str | None, tokenizer: str | None, adapter: str | None = None, *, blank: bool
) -> Checkpoint:
    """Opens a checkpoint's headers. A short name or its hub id needs no network: the catalogue knows its size."""
    known = releases() | {release.repository: release for release in releases().values()}
    release = known.get(checkpoint)
    if release and not release.folder and not Path(checkpoint).exists():
        sidecars = Sidecars(release.config.parent, local_copy(tokenizer) if tokenizer else None)
        model = blank_model(checkpoint, sidecars, Settings.read(local_copy(config or release.config)), checkpoint)
    elif blank:
        model = open_blank(checkpoint, config, tokenizer)
    else:
        return open_checkpoint(checkpoint, config, tokenizer, adapter, weights=False)
    return with_adapter(model, read_adapter(locate(adapter, weights=True))) if adapter else model


def with_new_classes(checkpoint: Checkpoint, classes: Sequence[str]) -> Checkpoint:
    if checkpoint.family.with_classes is None:
        raise InputError(f"A {checkpoint.family.name} model has no classes. Leave out --classes.")
    checkpoint.check()
    settings = checkpoint.family.with_classes(checkpoint.settings, classes)
    blank = blank_model(checkpoint.name, checkpoint.sidecars, settings, checkpoint.origin)
    kept = [
        link for link in checkpoint.table if link.part in checkpoint.parts and "head.classifier." not in link.variable
    ]
    kept_variables = {link.variable for link in kept}
    added = [link for link in blank.table if link.variable not in kept_variables]
    tensors = {link.name: tensor for link in kept if (tensor := checkpoint.tensors.get(link.name))}
    tensors |= {link.name: blank.tensors[link.name] for link in added}
    stored = replace(checkpoint.stored, tensors=tensors)
    new_variables = frozenset(link.variable for link in added)
    return replace(
        checkpoint, stored=stored, settings=settings, table=kept + added, base=checkpoint, new_variables=new_variables
    )


def _open_model(
    name: str,
    location: Location,
    config: PathLike | Settings | None,
    tokenizer: PathLike | None,
    weights: bool,
    tower: str | None,
) -> Checkpoint:
    sidecars, settings = _sidecars_and_settings(location, config, tokenizer)
    if (location.folder / RUN_FILE).is_file():
        trained, user_heads = split_user_heads(location.tensors(""))
        run = _open_run(blank_model(name, sidecars, settings, location.origin), trained, weights)
        return replace(run, user_heads=user_heads)
    has_config = bool(config) or "model_type" in settings
    model = recognise(name, location, sidecars, settings, has_config, tower)
    if sidecars.are_of_fine_weights:
        return replace(model, finely_tuned=frozenset(link.variable for link in model.table))
    return model


def _sidecars_and_settings(
    location: Location, config: PathLike | Settings | None, tokenizer: PathLike | None
) -> tuple[Sidecars, Settings]:
    # Some are read only when first needed, by which time the program may have changed its working folder.
    sidecars = Sidecars(location.folder.absolute(), local_copy(tokenizer).absolute() if tokenizer else None)
    sidecars.check_version()
    if not config:
        return sidecars, Settings.read_if_present(location.folder / "config.json")
    return sidecars, config if isinstance(config, Settings) else Settings.read(local_copy(config))


def _base_of(adapter: Adapter, weights: bool) -> tuple[str, Location]:
    cure = f"Name the base yourself: --ckpt BASE --adapter {adapter.origin}"
    if not (name := adapter.config.base):
        raise InputError(f"{adapter.config.settings.source} does not name its base model. {cure}")
    try:
        location = locate(name, weights=weights)
    except InputError as error:
        raise InputError(f"The adapter's base, {name}, cannot be opened. {error}\n{cure}") from error
    if holds_adapter(location) and not holds_model(location):
        raise InputError(f"The adapter's base, {name}, is an adapter too. {cure}")
    return name, location


def _adapted(base: Checkpoint, adapter: Adapter, location: Location, tokenizer: PathLike | None) -> Checkpoint:
    adapted = with_adapter(base, adapter)
    return adapted if tokenizer else with_sidecars_of(adapted, location.folder.absolute())


def _open_run(blank: Checkpoint, trained: TensorSet, weights: bool) -> Checkpoint:
    """Opens a run's folder. It holds what was trained, and the rest comes from the model that the run began with."""
    run = Settings.read(blank.sidecars.folder / RUN_FILE)
    run_links = with_extras(blank.table, {name: tensor.shape for name, tensor in trained.tensors.items()})
    links = run_links
    tensors = trained.tensors
    adapter = None
    # A run in bfloat16 has trained the rounded values themselves, and random weights have no bfloat16 base.
    settings = run.section("settings").values
    trained_in_float32 = settings.get("dtype") != "bfloat16" and not settings.get("from_scratch")
    finely_tuned = {link.variable for link in run_links if link.name in tensors and trained_in_float32}
    if "base" in run and any(link.name not in tensors for link in run_links):
        try:
            base = open_base(run, blank.settings, weights=weights)
        except InputError as error:
            keys = "`base` or `adapter`" if "adapter" in run else "`base`"
            raise InputError(
                f"The run in {blank.name} needs its base. If that has moved, mend {keys} in {run.source}. {error}"
            ) from error
        if weights and not base.is_base_of(run):
            raise InputError(f"{base.name} is no longer the model that {blank.name} was trained from. Restore it.")
        if settings.get("add_tokens"):
            base = with_room_for_tokens(base, blank.decoder_config.vocab_size - base.decoder_config.vocab_size)
        # A prefix keeps the base's names apart from the run's, which may be the same.
        inherited = [link.replace(name=BASE_PREFIX + link.name) for link in base.table if link.variable not in tensors]
        links = [link for link in run_links if link.name in tensors] + inherited
        tensors = dict(tensors)
        for link in inherited:
            if tensor := base.tensors.get(link.name.removeprefix(BASE_PREFIX)):
                tensors[link.name] = tensor
        adapter = base.adapter
        finely_tuned |= base.finely_tuned & {link.variable for link in inherited}
    stored = TensorSet("orbax", tensors, step=trained.step)
    return replace(blank, stored=stored, table=links, run=run, adapter=adapter, finely_tuned=frozenset(finely_tuned))
