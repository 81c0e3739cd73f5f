"""An opened checkpoint, which accounts for each of its tensors from the headers alone and without JAX."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

from jaxmodels.checkpoint.read.fingerprint import quick_fingerprint, weights_fingerprint
from jaxmodels.checkpoint.read.peft.contents import Adapter
from jaxmodels.checkpoint.read.variables import StoredVariable, stored_variables
from jaxmodels.checkpoint.sidecars import TEMPLATE_DEFAULTS, Sidecars
from jaxmodels.checkpoint.sources.locate import tokenizer_of_bucket, tokenizer_of_hub
from jaxmodels.errors import InputError, first_few
from jaxmodels.formats import mlx
from jaxmodels.formats.tensor import LazyTensor, TensorSet, is_float
from jaxmodels.inputs.media import TOWER_OF, Processor
from jaxmodels.inputs.text.tokenizer import Tokenizer
from jaxmodels.layers.projection.weight_types import QUANTIZED_TYPES, Int4Weight, array_names, type_of
from jaxmodels.layers.specs import LORA_NAMES, Quant
from jaxmodels.models.common.config import DecoderConfig, LanguageConfig, ModelConfig
from jaxmodels.models.common.family import Family
from jaxmodels.models.tables.links import Link, WeightTable
from jaxmodels.progress import elapsed_time
from jaxmodels.settings import Settings


@dataclass(frozen=True)
class Checkpoint:
    """A model's lazy tensors, with its family, its config and the weight table that links them to variables."""

    name: str
    stored: TensorSet
    sidecars: Sidecars
    family: Family
    settings: Settings
    """Its config.json, or that of the released size which it matches."""
    table: WeightTable
    ignored: str | None = None
    origin: str = ""
    """A name that finds these very files again, from any folder. With a PEFT adapter, it joins the two names."""
    run: Settings = field(default_factory=Settings)
    """The record of the fine-tuning run, if this is one."""
    base: "Checkpoint | None" = None
    """The original model, if `--classes` has given this one a new classifier."""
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

    @cached_property
    def tensors(self) -> dict[str, LazyTensor]:
        """The stored tensors, with MLX's packed weights presented as plain floats."""
        tensors = dict(self.stored.tensors)
        for name, inputs in self._packed.items():
            scales, biases = (tensors.pop(each, None) for each in mlx.companions(name))
            if scales and not is_float(scales.dtype):
                raise InputError(f"{scales.file}: {name} has {scales.dtype} scales. {mlx.NOT_AFFINE}")
            if scales and biases:
                tensors[name] = mlx.unpacked(name, tensors[name], scales, biases, inputs)
        return tensors

    @cached_property
    def _packed(self) -> dict[str, int]:
        words = {name for name, tensor in self.stored.tensors.items() if tensor.dtype == "uint32"}
        return {link.name: link.stored_shape[-1] for link in self.table if link.name in words}

    @cached_property
    def present(self) -> list[Link]:
        return [link for link in self.table if link.name in self.tensors]

    @cached_property
    def parts(self) -> list[str]:
        found = {link.part for link in self.present if not link.unused}
        return [part for part in self.family.parts if part in found]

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
        return [use for use, parts in self.needs.items() if {*parts} <= {*self.parts}]

    @cached_property
    def missing(self) -> list[str]:
        needed = (link for link in self.table if link.part in self.parts and not (link.unused or link.default))
        names = [*(link.name for link in needed), *(each for name in self._packed for each in mlx.companions(name))]
        return [name for name in dict.fromkeys(names) if name not in self.stored.tensors]

    @cached_property
    def unexpected(self) -> list[str]:
        unknown = self.tensors.keys() - {link.name for link in self.table}
        return sorted(name for name in unknown if not (self.ignored and re.match(self.ignored, name)))

    @cached_property
    def misshapen(self) -> list[Link]:
        return [link for link in self.present if not link.unused and not link.fits(self.tensors[link.name].shape)]

    @property
    def quantized_type(self) -> str | None:
        """The name of the narrowest weight type that it holds, such as "int8", or None if it is all float."""
        found = {
            kind
            for name, tensor in self.tensors.items()
            if (kind := type_of(tensor.dtype)) and self.tensors.keys() >= {*array_names(kind, name)}
        }
        return next((name for name, kind in QUANTIZED_TYPES.items() if kind in found), None)

    @property
    def parameters(self) -> int:
        """How many values it stores. A byte of a packed weight holds two."""
        is_packed = self.quantized_type == "int4"
        return sum(
            each.size * (2 if is_packed and type_of(each.dtype) is Int4Weight else 1) for each in self.tensors.values()
        )

    @property
    def has_adapters(self) -> bool:
        return any(name.endswith(LORA_NAMES) for name in self.tensors)

    def choose_quant(self, wanted: Quant | None) -> Quant:
        if wanted and wanted not in get_args(Quant):
            raise InputError(f"quant is {wanted!r}. Give one of {', '.join(get_args(Quant))}.")
        if wanted == "int4" and self.quantized_type == "int8":
            raise InputError(f"{self.name} is int8 already. For --quant int4, give the float model that it came from.")
        trained_with = self.run.section("settings").values.get("quant")
        default: Any = self.quantized_type or (trained_with if trained_with in [*QUANTIZED_TYPES] else "clamp")
        return wanted or default

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """Digests of the weights, under the keys that a run's record has for them."""
        if self.base:
            return self.base.fingerprints
        stored = self.tensors, self.stored.format
        with elapsed_time("Fingerprinting the weights"):
            return {"model": quick_fingerprint(*stored), "weights": weights_fingerprint(*stored)}

    def is_base_of(self, run: Settings) -> bool:
        """Tells whether these are the weights that the run with this record began with."""
        key = "weights" if "weights" in run.section("settings") else "model"
        return run.section("settings").text(key) == self.fingerprints[key]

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
        return self.sidecars.tokenizer_file() or tokenizer_of_bucket(self.name, self.family.name)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        file = self.tokenizer_file
        if file is None and self.family.default_tokenizer and not self.sidecars.tokenizer:
            file = tokenizer_of_hub(self.family.default_tokenizer)
        if file is None:
            raise InputError(
                f"{self.sidecars.tokenizer or self.name} has no tokenizer.json or tokenizer.model. "
                "Give the model's tokenizer, or its folder, with --tokenizer."
            )
        return Tokenizer(
            file,
            starts_with_bos=self.family.starts_with_bos,
            sentencepiece_template=self.family.default_template,
        )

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
        return self.full_config.without({*self.family.parts} - {*parts})

    def variables(self, parts: Collection[str]) -> dict[str, StoredVariable]:
        """Checks the checkpoint, and returns a source for each variable of these parts."""
        self.check()
        links = (row for row in self.table if row.part in parts and not row.unused)
        return stored_variables(links, self.tensors, self.finely_tuned)

    def unused_variables(self) -> dict[str, StoredVariable]:
        """Returns the variables that no module reads, but that the checkpoint holds whole."""

        def held(link: Link) -> bool:
            return link.name in self.tensors and link.fits(self.tensors[link.name].shape)

        variables = stored_variables((link for link in self.table if link.unused), self.tensors)
        return {name: variable for name, variable in variables.items() if all(map(held, variable.links))}

    def parts_for(self, *uses: str) -> list[str]:
        """Returns the parts that these uses need, and refuses a use that the family or the checkpoint lacks."""
        needs = self.needs
        for use in uses:
            if use not in needs:
                can = ", ".join(dict.fromkeys(map(_command, needs)))
                kind = f"{self.family.name} {self.task}" if self.task else self.family.name
                raise InputError(f"{self.name} is a {kind} model: it cannot {_command(use)}. It can {can}.")
        parts = list(dict.fromkeys(part for use in uses for part in needs[use]))
        for part in parts:
            self.require(part)
        return parts

    def require(self, part: str) -> None:
        if part not in self.parts:
            self.refuse_renamed_tensors()
            held = " and ".join(self.parts)
            in_mmproj = self.stored.format == "gguf" and self.parts == ["decoder"]
            cure = "Put its mmproj file in the same folder" if in_mmproj else "Give a checkpoint that has them"
            raise InputError(f"{self.name} has no {part} weights, only {held}. {cure}.")

    def refuse_renamed_tensors(self) -> None:
        """Refuses tensors that differ from this model's only in their prefix, which no other config would mend."""
        absent = {link.name for link in self.table if not link.unused and link.name not in self.stored.tensors}
        wanted = {_without_prefix(name): name for name in sorted(absent)}
        twins = {name: wanted[tail] for name in self.unexpected if (tail := _without_prefix(name)) in wanted}
        if 2 * len(twins) > len(self.unexpected):
            stored, expected = max(twins.items(), key=lambda pair: SequenceMatcher(None, *pair).quick_ratio())
            raise InputError(
                f"{self.name} names its tensors in a way that is not read: it has {stored} where a {self.family.name} "
                f"model has {expected}, and {len(twins) - 1} more like it. Another tool has renamed them. Give the "
                "model as transformers saves it, or rename the tensors."
            )

    def check(self) -> None:
        """Refuses a checkpoint that does not match its config exactly."""
        self.refuse_renamed_tensors()
        cure = f"Check that the files are whole and that {self.settings.source} is this model's config."
        if method := self.settings.section("quantization_config").values.get("quant_method"):
            cure = (
                f"It is quantised by {method}. Of such exports, only the usual forms of FP8, NVFP4, GPTQ and AWQ load. "
                "Give the model that it came from."
            )
        if self.misshapen and not (self._packed and self.missing):
            if all(sorted(self.tensors[each.name].shape) == sorted(each.stored_shape) for each in self.misshapen):
                cure = (
                    "Only the order of the axes is wrong, as when one library's tensors are given another's names. "
                    "Give the model as its own library saves it."
                )
            link = self.misshapen[0]
            others = len(self.misshapen) - 1
            tensor = self.tensors[link.name]
            raise InputError(
                f"{tensor.file}: tensor {link.name} has shape {list(tensor.shape)}, not {list(link.stored_shape)}"
                f"{f', and {others} more differ' if others else ''}. {cure}"
            )
        if self.missing:
            if not method:
                cure = f"Download or copy it again. If it is whole, it is not what {self.settings.source} describes."
            raise InputError(f"{self.name} lacks the tensor {first_few(self.missing)}. {cure}")
        if self.unexpected:
            raise InputError(f"{self.name} holds {first_few(self.unexpected)}, which the model cannot use. {cure}")


def _without_prefix(name: str) -> str:
    """Strips what comes before a layer's number, which changes when another tool wraps the model in its modules."""
    numbered = re.search(r"[^.]+\.\d+\..*", name)
    return numbered[0] if numbered else ".".join(name.split(".")[-2:])


def _command(use: str) -> str:
    return f"embed {use}" if use in (*TOWER_OF, "text") else use
