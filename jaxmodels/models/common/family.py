"""`Family`, the description through which shared code learns what a model has and can do."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from jaxmodels.formats.tensor import LazyTensor, TensorSet
from jaxmodels.inputs.media import TOWER_OF, Processor
from jaxmodels.models.common.config import ModelConfig
from jaxmodels.models.tables.links import WeightTable, native
from jaxmodels.settings import Settings

Config = TypeVar("Config", bound=ModelConfig)
Tensors = dict[str, LazyTensor]

LANGUAGE_NEEDS = {
    "generate": ("decoder",),
    **{kind: (tower,) for kind, tower in TOWER_OF.items()},
    "text": ("decoder",),
    "finetune": ("decoder",),
}


@dataclass(frozen=True)
class NamingScheme(Generic[Config]):
    """One way in which checkpoints name and lay out a family's tensors."""

    format: str
    table: Callable[[Config], WeightTable]
    adapt: Callable[[Settings], Settings] = lambda settings: settings
    """Changes config.json's settings, where such checkpoints hold another model than it describes."""
    ignored: str | None = None
    """A pattern for the names of unused tensors that are too many to list."""
    sizes: Mapping[str, Any] = field(default_factory=dict)
    """What the tensors' shapes say of the config, for a checkpoint that has none."""
    rearrange: Callable[[Tensors], Tensors] = lambda tensors: tensors
    """Undoes what the writer did to the tensors that a link cannot describe."""


def native_scheme(table: Callable[[Config], WeightTable]) -> NamingScheme[Config]:
    return NamingScheme("orbax", lambda config: native(table(config)))


@dataclass(frozen=True)
class GgufFormat(Generic[Config]):
    """How llama.cpp and Ollama store a family: a text file, and any towers in an `mmproj` beside it."""

    architecture: str
    table: Callable[[Config], WeightTable]
    read_settings: Callable[[Settings, Tensors, Settings], Settings]
    """Makes the model's settings from both files' metadata and tensors, and whatever config.json there is."""
    read_tensors: Callable[[Config, Tensors], Tensors]
    """Rearranges the files' tensors into those of the table."""
    write_text: Callable[[Config, Tensors], tuple[dict[str, Any], Tensors]]
    """Returns the text file's metadata and tensors. It is the inverse of `read_settings` and `read_tensors`."""
    write_towers: Callable[[Config, Tensors], tuple[dict[str, Any], Tensors]] | None = None
    float32_names: str = "$^"
    """A pattern for the tensors that stay float32, as every vector does."""
    marker_tokens: Callable[[Config], dict[int, str]] = lambda config: {}
    """The spellings of the towers' ids, which an older file's tokenizer lacks."""
    adapt_table: Callable[[WeightTable, Tensors], WeightTable] = lambda table, tensors: table
    """Fits the table to a file that fuses or splits tensors otherwise than we write them."""
    experts_architecture: str | None = None
    """The architecture of a model with experts, if that has a name of its own."""
    projector: str | None = None
    """How the projector types of its mmproj begin, if not as the architecture does."""
    ignored: str | None = None
    """A pattern for the names of unused tensors that are too many to list."""

    def owns_mmproj(self, metadata: Mapping[str, Any]) -> bool:
        if self.write_towers is None:
            return False
        projectors = (str(value) for key, value in metadata.items() if key.endswith("projector_type"))
        return all(projector.startswith(self.projector or self.architecture) for projector in projectors)


@dataclass(frozen=True)
class Family(Generic[Config]):
    name: str
    model_types: tuple[str, ...]
    """The values of `model_type` in config.json that mean this family."""
    read_config: Callable[[Settings], Config]
    """Reads the family's config from its config.json."""
    schemes: Mapping[str, NamingScheme[Config]]
    """The naming schemes. One named after a format is also written; each family has "safetensors" and "orbax"."""
    module: str
    """Where the NNX module is, as "package:class". Only loading imports it, and JAX with it."""
    make_processor: Callable[[Config, Settings], Processor] = lambda config, settings: Processor()
    starts_with_bos: bool = False
    default_template: str | None = None
    """The chat template for a bare SentencePiece model, which cannot carry one, and for a graft that lacks one."""
    needs: Mapping[str, tuple[str, ...]] = field(default_factory=LANGUAGE_NEEDS.copy)
    """The parts that each of the family's uses needs. A kind of input, such as "image", stands for embedding it."""
    objective: str = "next-token"
    """What `finetune` trains it on: a key of `training.objectives.OBJECTIVES`."""
    recognise: Callable[[TensorSet], list[NamingScheme[Config]]] | None = None
    """Makes the schemes that suit some tensors, for a family with too many variants to try them all."""
    tower_names: Mapping[str, str] = field(default_factory=dict)
    """A pattern for a tower's stored names, which spares opening or downloading the other shards."""
    projector_modules: tuple[str, ...] = ()
    """The paths of the modules that turn a tower's output into soft tokens, which `--train projector` trains."""
    default_tokenizer: str | None = None
    """The hub id to take the tokenizer from, for a family whose checkpoints carry none."""
    with_classes: Callable[[Settings, Sequence[str]], Settings] | None = None
    """Changes the settings to those for other classes. The module's `head.classifier` then starts afresh."""
    peft_table: Callable[[Config], WeightTable] | None = None
    """A table with the names of transformers' modules, where its files use other names."""
    peft_classes: Mapping[str, str] = field(default_factory=dict)
    """transformers' class for each `model_type` of which AutoModelForCausalLM would not load the whole model."""
    token_roles: Callable[[Config], dict[str, int]] = lambda config: {}
    """The ids that transformers' processor asks the tokenizer for, such as "boi" for its `boi_token`."""
    transformers_limit: Callable[[Any], str | None] = lambda processor: None
    """Returns a warning for the processor of a model of unusual sizes, which transformers does not run as it is."""
    without_unread: Callable[[Settings], Settings] = lambda settings: settings
    """Changes the settings to those of a checkpoint that lacks the tensors which its scheme ignores."""
    gguf: GgufFormat[Config] | None = None
    architectures: Mapping[str, str] = field(default_factory=dict)
    """transformers' class for each `model_type` that has towers, where they can be grafted on."""

    @property
    def parts(self) -> list[str]:
        return list(dict.fromkeys(part for parts in self.needs.values() for part in parts))

    @property
    def generates(self) -> bool:
        return "generate" in self.needs

    @property
    def in_transformers(self) -> bool:
        return self.generates or self.peft_table is not None

    @property
    def formats(self) -> list[str]:
        """The formats that it can be written in."""
        names = [name for name, scheme in self.schemes.items() if scheme.format == name]
        return [*names, "gguf"] if self.gguf else names

    def module_table(self, config: Config) -> WeightTable:
        """Returns a table with the names of transformers' modules, which PEFT uses."""
        make_table = self.peft_table or self.schemes["safetensors"].table
        return make_table(config)

    def schemes_for(self, stored: TensorSet) -> list[NamingScheme[Config]]:
        if stored.format == "gguf":
            if self.gguf is None or not self.gguf.owns_mmproj(stored.metadata):
                return []
            return [scheme for scheme in self.schemes.values() if scheme.format == "gguf"]
        schemes = self.recognise(stored) if self.recognise else self.schemes.values()
        # PyTorch and MLX name their tensors as safetensors files do, so only the layouts tell them apart.
        alike = ("safetensors", "pytorch", "mlx")
        formats = alike if stored.format in alike else (stored.format,)
        return [scheme for scheme in schemes if scheme.format in formats or stored.format == "listing"]

    def module_class(self) -> Callable[..., Any]:
        return pkgutil.resolve_name(self.module)
