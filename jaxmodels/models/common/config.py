"""The base classes of the families' configs, and readers for the keys that transformers' decoders share."""

from collections.abc import Collection
from dataclasses import dataclass, field, fields, replace
from typing import Self

from jaxmodels.layers.specs import AttentionSpec, DeltaSpec, ExpertsSpec
from jaxmodels.settings import Settings

SLIDING = "sliding_attention"
FULL = "full_attention"


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    max_position_embeddings: int
    norm_eps: float
    attention: tuple[AttentionSpec | DeltaSpec, ...]
    """Each layer's kind of attention, with its sizes."""
    intermediate_size: tuple[int, ...]
    """Each layer's MLP size."""
    tied_head: bool
    """Whether the token embedding matrix is also the output head."""
    experts: ExpertsSpec | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class SoftmaxDecoderConfig(DecoderConfig):
    """A decoder that has softmax attention in every layer."""

    attention: tuple[AttentionSpec, ...]


@dataclass(frozen=True)
class GemmaDecoderConfig(SoftmaxDecoderConfig):
    per_layer_shape: tuple[int, int, int]
    """The per-layer embeddings' vocabulary size, layer count and size. A size of 0 means that there are none."""
    logit_cap: float | None


@dataclass(frozen=True)
class ModelConfig:
    """A family's config. It has a field named after each part, which is None if that part is absent or not loaded."""

    def without(self, parts: Collection[str]) -> Self:
        dropped = {part.name: None for part in fields(self) if part.name in parts}
        return replace(self, **dropped)

    def allows(self, use: str) -> bool:
        """Tells whether this model has one of its family's uses, given the parts that the use needs."""
        return True


@dataclass(frozen=True)
class LanguageConfig(ModelConfig):
    hidden_size: int
    """The decoder's hidden size, which the towers need even when they are loaded without it."""
    decoder: DecoderConfig | None
    placeholder_ids: tuple[int, ...] = field(default=(), kw_only=True)
    """The ids whose places soft tokens fill, which stay known when the towers are not loaded."""


def head_counts(settings: Settings, heads: int | None, kv_heads: int | None) -> tuple[int, int]:
    heads = settings.integer("num_attention_heads", heads)
    kv_heads = settings.integer("num_key_value_heads", kv_heads or heads)
    if heads % kv_heads:
        settings.refuse("num_key_value_heads", f"a divisor of the {heads} attention heads")
    return heads, kv_heads


def read_experts(settings: Settings, top_k_key: str) -> ExpertsSpec:
    spec = ExpertsSpec(
        count=settings.integer("num_experts"),
        top_k=settings.integer(top_k_key),
        intermediate_size=settings.integer("moe_intermediate_size"),
    )
    if spec.top_k > spec.count:
        settings.refuse(top_k_key, f"at most the {spec.count} experts")
    return spec


def layer_types(settings: Settings, depth: int, period: int, other_type: str = SLIDING) -> tuple[str, ...]:
    default = [FULL if (index + 1) % period == 0 else other_type for index in range(depth)]
    types = settings.list_of("layer_types", str, default, count=depth)
    if not set(types) <= {other_type, FULL}:
        settings.refuse("layer_types", f"a list of {other_type} and {FULL}")
    return types


def kv_sources(settings: Settings, types: tuple[str, ...], shared_by_default: int) -> list[int | None]:
    """Returns each layer's KV source. The last layers share those of the last layer of their type that has its own."""
    shared_count = settings.integer("num_kv_shared_layers", shared_by_default, least=0)
    owner_count = max(len(types) - shared_count, 0)
    last_owner = {kind: index for index, kind in enumerate(types[:owner_count])}
    if not set(types) <= last_owner.keys():
        settings.refuse("num_kv_shared_layers", "small enough to leave a layer of each type with keys of its own")
    return [None if index < owner_count else last_owner[kind] for index, kind in enumerate(types)]


def plain_rope_theta(settings: Settings, parameters: Settings, old_key: str, default: float) -> float:
    """Returns the base of an unscaled RoPE, from `rope_parameters` or from its key before transformers 5."""
    for scaling in (parameters, settings.section("rope_scaling")):
        scaling.require_one_of("rope_type", "default")
        scaling.require_one_of("type", "default")
    return parameters.number("rope_theta", settings.number(old_key, default))
