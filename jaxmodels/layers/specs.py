"""The shared layers' sizes and variable names. This imports no JAX, so that configs and weight tables can use it."""

from dataclasses import dataclass
from typing import ClassVar, Literal

Quant = Literal["clamp", "fake", "int8", "int4"]
"""The values of `--quant`. Each stands for a `RangeMode`, and the last two for a weight type as well."""
Ship = Literal["q4_0", "q4_1", "q8_0"]
"""The values of `--ship`: the GGUF types whose rounding a run can train through."""
RangeMode = Literal["clamp", "fake", "int8"]
"""What clip ranges do: limit the activations, also round them to 256 levels, or multiply those levels as integers."""
CLIP_BOUNDS = ("input_min", "input_max", "output_min", "output_max")

# The names of a LoRA adapter's variables, as checkpoints store them.
LORA_A = "lora_a"
LORA_B = "lora_b"
LORA_SCALING = "lora_gain"
LORA_NAMES = (LORA_A, LORA_B, LORA_SCALING)
LORA_MASK = "lora_mask"
"""An adapter has this further variable where it leaves out a layer or a fused half, or where their ranks differ."""

# The rows of new tokens, and their ids, are in a module that is named after the matrix which it stands beside.
TOKENS_SUFFIX = "_tokens"
TOKEN_ROWS = f"{TOKENS_SUFFIX}.rows"
TOKEN_IDS = f"{TOKENS_SUFFIX}.ids"


def token_row_names(matrix: str) -> tuple[str, str]:
    return matrix + TOKEN_ROWS, matrix + TOKEN_IDS


def range_mode_of(quant: Quant) -> RangeMode:
    return "clamp" if quant == "int4" else quant


@dataclass(frozen=True)
class AttentionSpec:
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    rope_theta: float
    rope_fraction: float = 1.0
    window: int | None = None
    """The sliding window: how many tokens a query sees, itself included."""
    kv_source: int | None = None
    """With KV sharing, the earlier layer whose keys and values this one reads."""
    norm_eps: float | None = None
    """If it is set, queries and keys are normalised (QK-norm)."""
    norm_offset: float = 0.0
    value_norm: bool = False
    """Whether the values are normalised too, and the logits left unscaled, as in Gemma."""
    values_from_keys: bool = False
    """Whether the keys' projection also gives the values (K=V). Their norms and RoPE still make the two differ."""
    gated: bool = False
    """Whether each query head comes with a gate for its output."""
    bias: bool = False
    clipped: bool = False
    rope_factors: tuple[float, ...] = ()
    """What each RoPE frequency is divided by, as in Llama 3's scaling."""


@dataclass(frozen=True)
class DeltaSpec:
    hidden_size: int
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    kernel: int
    norm_eps: float
    kv_source: ClassVar[None] = None

    @property
    def channels(self) -> int:
        """The output size of the fused projection, which holds all queries, then all keys, then all values."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    top_k: int
    intermediate_size: int


@dataclass(frozen=True)
class ConformerSpec:
    hidden_size: int
    heads: int
    depth: int
    span: int
    """How many steps a query sees, itself included."""
    kernel: int
    logit_cap: float
    residual_weight: float
    activation_limit: float
    conv_norm_eps: float
    mel_bins: int
    subsampling_channels: tuple[int, ...]
    key_scale: float = 1.0
    clipped: bool = False

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.heads

    @property
    def subsampled_bins(self) -> int:
        return -(-self.mel_bins // 2 ** len(self.subsampling_channels))
