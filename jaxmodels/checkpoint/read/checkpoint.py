"""An opened checkpoint, with its config, its tokenizer and its history. It imports no JAX."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import cast, get_args

from jaxmodels.checkpoint.read.fingerprint import fingerprints_of
from jaxmodels.checkpoint.read.inventory import Inventory
from jaxmodels.checkpoint.read.peft.contents import Adapter
from jaxmodels.checkpoint.read.tokenizer import find_tokenizer, open_tokenizer
from jaxmodels.checkpoint.read.user_heads import UserHeads
from jaxmodels.checkpoint.read.variables import StoredVariable, stored_variables
from jaxmodels.checkpoint.sidecars import TEMPLATE_DEFAULTS
from jaxmodels.errors import InputError
from jaxmodels.inputs.media import TOWER_OF, Processor
from jaxmodels.inputs.text.tokenizer import Tokenizer
from jaxmodels.layers.projection.weight_types import QUANTIZED_TYPES
from jaxmodels.layers.specs import Quant, Ship
from jaxmodels.models.common.config import DecoderConfig, LanguageConfig, ModelConfig
from jaxmodels.models.tables.links import Link
from jaxmodels.progress import log
from jaxmodels.settings import Settings


@dataclass(frozen=True)
class Checkpoint(Inventory):
    """A model's lazy tensors, with its family, its config and the weight table that links them to variables."""

    origin: str = ""
    """A name that finds these very files again, from any folder. With a PEFT adapter, it joins the two names."""
    run: Settings = field(default_factory=Settings)
    """The record of the fine-tuning run, if this is one."""
    base: "Checkpoint | None" = None
    """The original model, if `--classes` has given this one a new classifier, or `--add-tokens` new tokens."""
    new_variables: frozenset[str] = frozenset()
    """The variables that the new classifier brings, which have no values yet."""
    adapter: Adapter | None = None
    """The PEFT adapter that has been applied to it, or to the model that its run began with."""
    unadapted: "Checkpoint | None" = None
    """The model without `adapter`, unless this is a run."""
    finely_tuned: frozenset[str] = frozenset()
    """The variables that were changed in float32, by steps that may be smaller than those of bfloat16."""
    keeps_run_defaults: bool = True
    """Whether a run's budget for pictures holds for its model too."""
    thinking_in_template: bool = False
    """Whether its chat template is given `default_thinking`, for other libraries, which look nowhere else for it."""
    user_heads: UserHeads = field(default_factory=dict)
    """The heads that `Model.save` has stored with it, which are no part of the model or of its `tensors`."""

    @property
    def steps(self) -> dict[str, int]:
        """For a run of `finetune`: the `step` that these weights are from, and the `steps` that it is to take."""
        planned = self.run.section("settings").values.get("steps")
        return {"step": self.stored.step, "steps": planned} if self.stored.step and planned else {}

    @property
    def step_in_words(self) -> str:
        return f"{self.steps['step']} of {self.steps['steps']}"

    @property
    def default_thinking(self) -> bool | None:
        """Whether it was fine-tuned under the thinking prompt, where all its rows had that alike."""
        if "thinking" in self.run:
            return self.run.flag("thinking", False)
        switches = self.sidecars.generation_settings().section(TEMPLATE_DEFAULTS)
        return switches.flag("enable_thinking", False) if "enable_thinking" in switches else None

    @property
    def ship(self) -> str | None:
        """For a run with `--ship`: the GGUF type to which its weights are rounded, wherever they are used."""
        settings = self.run.section("settings")
        if settings.values.get("ship") is None:
            return None
        settings.require_one_of("ship", *get_args(Ship))
        return settings.text("ship")

    def shipped_as(self, ship: str) -> "Checkpoint":
        """Returns the model that a run with this `--ship` starts from."""
        settings = self.run.section("settings").updated({"ship": ship})
        return replace(self, run=self.run.updated({"settings": settings.values}))

    def refuse_if_shipped(self, reason: str, cure: str) -> None:
        if self.ship:
            raise InputError(f"{self.name} was trained to be rounded to {self.ship}, and {reason}. {cure}")

    @property
    def needs(self) -> dict[str, tuple[str, ...]]:
        """The parts that each use of such a model needs."""
        return {use: parts for use, parts in self.family.needs.items() if self.full_config.allows(use)}

    @property
    def task(self) -> str | None:
        """What it is trained and scored on, in a family whose models differ in that."""
        return getattr(self.full_config, "task", None)

    @property
    def uses(self) -> list[str]:
        return [use for use, parts in self.needs.items() if set(parts) <= set(self.parts)]

    def choose_quant(self, wanted: Quant | None) -> Quant:
        """Checks `wanted`. The default is the stored weight type, or else the one that a run was trained on."""
        if wanted and wanted not in get_args(Quant):
            raise InputError(f"quant is {wanted!r}. Give one of {', '.join(get_args(Quant))}.")
        if wanted == "int4" and self.quantized_type == "int8":
            raise InputError(f"{self.name} is int8 already. For --quant int4, give the float model that it came from.")
        trained_with = self.run.section("settings").values.get("quant")
        if wanted:
            return wanted
        if self.quantized_type:
            return cast(Quant, self.quantized_type)
        return cast(Quant, trained_with) if trained_with in list(QUANTIZED_TYPES) else "clamp"

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """Digests of the weights, under the keys that a run's record has for them."""
        if self.base:
            return self.base.fingerprints
        return fingerprints_of(self.tensors, self.stored.format)

    def is_base_of(self, run: Settings) -> bool:
        """Tells whether these are the weights that the run with this record began with."""
        run_settings = run.section("settings")
        key = "weights" if "weights" in run_settings else "model"
        return run_settings.text(key) == self.fingerprints[key]

    @cached_property
    def stop_ids(self) -> set[int]:
        eos_id = self.tokenizer.eos_id
        return self.sidecars.stop_ids(self.settings) | (set() if eos_id is None else {eos_id})

    def processor(self, parts: Collection[str]) -> Processor:
        processor = self.family.make_processor(self.config(parts), self.sidecars.processor_settings())
        budget = self.run.section("settings").values.get("max_image_tokens")
        if budget and self.keeps_run_defaults and "vision" in parts:
            processor.set_max_image_tokens(budget)
        return processor

    @cached_property
    def tokenizer_file(self) -> Path | None:
        return find_tokenizer(self.name, self.sidecars, self.family)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = open_tokenizer(self.tokenizer_file, self.name, self.sidecars, self.family)
        if self.thinking_in_template and tokenizer.template and self.default_thinking is not None:
            tokenizer.template = tokenizer.template.thinking_by_default(self.default_thinking)
        return tokenizer

    @cached_property
    def full_config(self) -> ModelConfig:
        return self.family.read_config(self.settings)

    @property
    def language_config(self) -> LanguageConfig:
        assert isinstance(self.full_config, LanguageConfig)
        return self.full_config

    @property
    def decoder_config(self) -> DecoderConfig:
        assert self.language_config.decoder
        return self.language_config.decoder

    def config(self, parts: Collection[str]) -> ModelConfig:
        """Returns the config of these parts alone."""
        return self.full_config.without(set(self.family.parts) - set(parts))

    def variables(self, parts: Collection[str]) -> dict[str, StoredVariable]:
        """Checks the checkpoint, and returns a source for each variable of these parts."""
        self.check()
        links = (link for link in self.table if link.part in parts and not link.unused)
        return stored_variables(links, self.tensors, self.finely_tuned)

    def unused_variables(self) -> dict[str, StoredVariable]:
        """Returns the variables that no module reads, but that the checkpoint holds whole."""

        def is_stored(link: Link) -> bool:
            return link.name in self.tensors and link.fits(self.tensors[link.name].shape)

        variables = stored_variables((link for link in self.table if link.unused), self.tensors)
        return {name: variable for name, variable in variables.items() if all(map(is_stored, variable.links))}

    def warn_of_user_heads(self, result: str) -> None:
        """Tells that a result which is made of this model, such as "the export", will lack the user's heads."""
        for name in self.user_heads:
            log.warning(
                "The head `%s` is left out of %s, which holds only the model's own layers. It stays in %s, from where "
                "`model.load_head` and `model.saved_heads` give it back.",
                name,
                result,
                self.name,
            )

    def parts_for(self, *uses: str) -> list[str]:
        """Returns the parts that these uses need, and refuses a use that the family or the checkpoint lacks."""
        needs = self.needs
        for use in uses:
            if use not in needs:
                commands = ", ".join(dict.fromkeys(map(_command, needs)))
                kind = f"{self.family.name} {self.task}" if self.task else self.family.name
                raise InputError(f"{self.name} is a {kind} model: it cannot {_command(use)}. It can {commands}.")
        parts = list(dict.fromkeys(part for use in uses for part in needs[use]))
        for part in parts:
            self.require(part)
        return parts


def _command(use: str) -> str:
    return f"embed {use}" if use in (*TOWER_OF, "text") else use
