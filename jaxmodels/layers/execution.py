"""How a model is run, as opposed to what it computes: remat, kernels and chunk sizes. None of it changes a result."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeVar, cast

import jax
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxmodels.layers.offload import with_input_on_host
from jaxmodels.parallel.gpus import multiplies_only_float16

Function = TypeVar("Function", bound=Callable[..., Any])

Remat = Literal["none", "matmuls", "full", "offload"]
"""What a layer keeps for the backward pass: everything, its projections' and attention's results, only its input, or
that input in the host's memory.
"""

KEPT = "matmul"
KEPT_WITHOUT_REMAT = "attention_weights"
"""Checkpoint names: of the arrays that the remat "matmuls" keeps, and of those that only "none" does."""


@dataclass(frozen=True)
class ExecutionOptions:
    """The defaults suit any accelerator. They may change when a run resumes."""

    device: jax.Device | None = None
    """The device that is compiled for. It is None under the user's own `jit`, which may lower for any platform."""
    remat: Remat | None = None
    """None leaves the choice to each stack of layers, where the device's memory is not known."""
    kernels: bool = True
    """Whether attention may use splash or cuDNN, and experts a TPU's ragged products."""
    float16_products: bool = False
    """Whether bfloat16 matmuls run in scaled float16, and a decoder's residual stream in float32."""
    loss_tokens: int = 1024
    """How many tokens' logits a device holds at once."""
    attention_scores: int = 1 << 26
    """How many attention scores a device holds at once, where no kernel hides them."""
    expert_bytes: int = 2 << 30
    """How much the experts' grouped products may hold at once. Where that is too little, experts run in a loop."""
    long_row: int | None = 8192
    """From this length, causal attention skips the hidden tiles of scores, which saves more than its loop costs."""
    block_tokens: int | None = None
    """How many tokens a device takes at once through an MLP, or through a whole layer of a long row. None means all."""
    row_blocks: int = 1
    """How many blocks a row has been cut into, of which the trace holds one. Only `plan`'s prices depend on it."""
    prefill_tokens: int = 512
    """The length of the chunks in which a prompt is read."""
    frames: int = 8
    """The most frames that a device's tower takes at once by default."""
    lone_token_padding: int = 0
    """How many tokens of padding follow the real one, where a device decodes a single row."""
    spare_tokens: int = 0
    """How many of each row's last tokens are such padding, in the trace in progress. Only decoding sets it."""

    @classmethod
    def for_platform(cls, platform: str) -> Self:
        if platform == "cpu":  # Small chunks keep a CPU busy, and fit its caches better.
            return cls(
                loss_tokens=128, attention_scores=1 << 28, expert_bytes=0, long_row=None, prefill_tokens=128, frames=1
            )
        if platform == "gpu":
            # With one token, XLA writes a matmul's products to memory before it sums them, and splits every norm.
            return cls(lone_token_padding=1)
        return cls()

    @classmethod
    def for_device(cls, device: jax.Device, memory: int | None) -> Self:
        """Sizes the chunks so that the scores and the logits each take a few percent of its `memory`."""
        options = replace(cls.for_platform(device.platform), device=device)
        options = replace(options, float16_products=multiplies_only_float16(device))
        if memory is None:
            return options
        options = replace(options, expert_bytes=memory // 8)
        return replace(options, attention_scores=memory // 256, loss_tokens=1024 if memory >= 24 << 30 else 512)

    def is_long(self, length: int) -> bool:
        return self.long_row is not None and length >= self.long_row

    @property
    def platform(self) -> str | None:
        """The device's platform, as `lax.platform_dependent` names it."""
        if self.device is None:
            return None
        if self.device.platform != "gpu":
            return self.device.platform
        return "rocm" if "rocm" in self.device.client.platform_version.lower() else "cuda"


# JAX's caches of traces take this context into their keys.
_CURRENT = jax.make_user_context(None)


def execution() -> ExecutionOptions:
    """Returns the options of the trace in progress. Outside `executing`, they are those of the host's own devices."""
    return _CURRENT.value or replace(ExecutionOptions.for_device(jax.local_devices()[0], None), device=None)


def executing(options: ExecutionOptions | None = None, **changes: Any) -> contextlib.AbstractContextManager[Any]:
    """Makes what is traced inside it follow these options, or else the current ones, with any changes."""
    return _CURRENT(replace(options or execution(), **changes))


def expected_trips(count: int) -> contextlib.AbstractContextManager[Any]:
    """Tells `plan` how often a loop of traced length inside it usually runs."""
    return jax.named_scope(f"expected_trips_{count}")


def kept(x: Array) -> Array:
    """Marks an array that is expensive to compute again, so that the remat "matmuls" keeps it."""
    return checkpoint_name(x, KEPT)


def rematerialized(
    layer: Function, *, default: Remat = "full", in_scan: bool = False, may_offload: bool = False
) -> Function:
    """Applies the current remat to a layer's function. Identical layers share one trace.

    If it `may_offload`, its second argument is the input that can wait on the host.
    """
    remat = execution().remat or default
    if remat == "offload" and not may_offload:
        remat = "full"
    return cast(Function, _with_remat(layer, remat, in_scan))


@functools.lru_cache(maxsize=64)
def _with_remat(layer: Callable[..., Any], remat: Remat, in_scan: bool) -> Callable[..., Any]:
    if remat == "offload":
        return with_input_on_host(layer)
    if remat == "none" and not in_scan:
        return jax.jit(layer)
    # A scan copies what it keeps into a stack and out again, which takes longer than elementwise work does.
    saved_names = {"none": (KEPT, KEPT_WITHOUT_REMAT), "matmuls": (KEPT,), "full": ()}[remat]
    policy = jax.checkpoint_policies.save_only_these_names(*saved_names)
    # A scan also keeps XLA from merging the recomputation with the forward pass.
    return jax.checkpoint(layer, policy=policy, prevent_cse=not in_scan)
