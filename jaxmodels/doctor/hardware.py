"""Runs small models, the fused kernels and a sharded step on this host's devices, and compares with one CPU.

As a program, it writes what it finds to a file, a line at a time, so that a crash loses nothing.
"""

import dataclasses
import functools
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from jaxmodels.checkpoint.read.opening import open_checkpoint
from jaxmodels.checkpoint.sources.catalogue import FOLDER
from jaxmodels.data.batches.token_batch import empty_batch
from jaxmodels.doctor.installation import Check
from jaxmodels.evaluation.suite import BUNDLED
from jaxmodels.inference.runner import Runner
from jaxmodels.layers import backend
from jaxmodels.layers.backend import AttentionMask, Lookahead, kernels
from jaxmodels.layers.backend.cpu_attention import attend_densely
from jaxmodels.layers.specs import Quant
from jaxmodels.parallel.sharding import Devices
from jaxmodels.training.config.training import TrainingConfig
from jaxmodels.training.model_defaults import fit_to_model
from jaxmodels.training.objectives import objective_for
from jaxmodels.training.step.prepare import prepare_step
from jaxmodels.verification.compare import relative_error

MODELS = {
    "gemma3n": FOLDER / "gemma3n-nano",
    "gemma4": FOLDER / "gemma4-nano",
    "qwen3_5": FOLDER / "tiny/qwen3_5_moe",
    "llama": FOLDER / "tiny/llama",
    "sapiens2": FOLDER / "sapiens2-nano",
    "unitok": FOLDER / "unitok-nano",
}
_MEDIA = {"image": BUNDLED / "figures/images/0.png", "audio": BUNDLED / "speech/03.flac"}
# Of the relative error. Rounding alone stays well under these, and a wrong result is off by about 1.
_FLOAT32 = 1e-3
_BFLOAT16 = 0.06
_INT8 = 0.1
_KERNEL = 0.03
_KERNEL_CALLS = {"tpu_custom_call": "splash", "__cudnn$": "cuDNN"}


class Measurement(NamedTuple):
    label: str
    error: float
    limit: float


def one_cpu() -> Devices:
    return Devices.choose("data=1", False, 1, jax.local_devices(backend="cpu")[:1])


def all_devices() -> Devices:
    """Returns a mesh that shards the weights by both FSDP and tensor parallelism, as far as the devices allow."""
    devices = jax.local_devices()
    tensor = 1 if len(devices) % 2 else 2
    return Devices.choose(f"fsdp=-1,tensor={tensor}", False, 1, devices)


def check_family(family: str) -> Iterator[Measurement]:
    reference = _load(family, "float32", one_cpu())
    if jax.default_backend() != "cpu":
        yield Measurement("float32", _largest_error(_load(family, "float32"), reference), _FLOAT32)
    yield Measurement("bfloat16", _largest_error(_load(family, "bfloat16"), reference), _BFLOAT16)


def check_int8() -> Iterator[Measurement]:
    """Compares true int8 matmuls with fake quantisation."""
    runner = _load("gemma4", "float32", quant="int8")
    reference = _load("gemma4", "float32", one_cpu(), "fake")
    yield Measurement("against fake quantisation", _largest_error(runner, reference), _INT8)


def check_attention() -> Iterator[Measurement]:
    """Compares each kernel and block size, and their gradients, with plain attention on one CPU."""
    rows = all_devices().batch_shards
    examples = np.tile(np.arange(512, dtype=np.int32) // 300, (rows, 1))
    causal = AttentionMask(causal=True, query_segments=jnp.asarray(examples), key_segments=jnp.asarray(examples))
    sliding = dataclasses.replace(causal, window=200)
    in_picture = jnp.tile((jnp.arange(512) >= 100) & (jnp.arange(512) < 200), (rows, 1))
    two_way = dataclasses.replace(sliding, lookahead=Lookahead.within(in_picture))
    padded = AttentionMask.without_padding(jnp.tile(jnp.arange(300) < 250, (rows, 1)))
    yield _attention("causal", causal, 512, head_dim=128)
    yield _attention("sliding", sliding, 512, head_dim=256)
    yield _attention("causal", causal, 512, head_dim=512)
    yield _attention("two-way pictures", two_way, 512, head_dim=256)
    yield _attention("tower", AttentionMask(), 2057, head_dim=64)
    yield _attention("padded tower", padded, 300, head_dim=72)
    yield _attention("causal in float32", causal, 512, head_dim=128, dtype=jnp.float32)


def _attention(
    label: str, mask: AttentionMask, tokens: int, head_dim: int, dtype: DTypeLike = jnp.bfloat16
) -> Measurement:
    devices = all_devices()
    scale = head_dim**-0.5
    rows = devices.batch_shards
    refused_before = len(kernels.refusals)
    shapes = [(rows, tokens, 4, head_dim), *[(rows, 1, tokens, head_dim)] * 2]
    rounded = [array.astype(dtype) for array in map(np.random.default_rng(0).standard_normal, shapes)]
    mask = jax.device_get(mask)
    with devices.scope():
        lowered = _with_gradients(functools.partial(backend.attend, mask=mask, scale=scale)).lower(*rounded)
        got = jax.device_get(lowered.compile()(*rounded))
    with one_cpu().scope():
        plain = functools.partial(attend_densely, visible=mask.dense(*map(jnp.asarray, rounded[:2])), scale=scale)
        want = jax.device_get(_with_gradients(plain)(*(array.astype(np.float32) for array in rounded)))
    program = lowered.as_text()
    kernel = next((name for call, name in _KERNEL_CALLS.items() if call in program), "unfused")
    if refusals := kernels.refusals[refused_before:]:
        kernel += f", since the compiler refused the kernel: {refusals[0]}"
    limit = _FLOAT32 if dtype == jnp.float32 else _KERNEL
    error = np.max(list(map(relative_error, got, want)))
    return Measurement(f"{label}, heads of {head_dim} ({kernel})", error, limit)


def check_training() -> Iterator[Measurement]:
    """Compares a sharded step with one CPU's. Gradients count too, since they can be wrong under a right loss."""
    devices = all_devices()
    opened = open_checkpoint(MODELS["gemma4"])
    rows = 2 * devices.batch_shards
    checkpoint, config = fit_to_model(opened, TrainingConfig.of(steps=1, dtype="float32", batch_size=rows))
    tokens = np.random.default_rng(0).integers(5, 256, (rows, 129), np.int32)
    batch = empty_batch(rows, 128, {})._replace(tokens=tokens[:, :-1], targets=tokens[:, 1:])
    batch.positions[:] = np.arange(128)
    batch.targets[:, :80] = -1
    batch = batch.with_target_places(48)

    def step(devices: Devices) -> tuple[float, np.ndarray]:
        compiled = prepare_step(objective_for(checkpoint, config), devices)
        state, metrics = compiled.run(compiled.first_state(), compiled.load(compiled.abstract_frozen), batch, False)
        moments = optax.tree.get(state.optimizer, "mu")  # After one step, these are the gradients, scaled.
        return float(metrics.loss), np.concatenate([np.ravel(moment) for moment in jax.device_get(moments).values()])

    for label, got, want in zip((f"on {devices}, loss", "gradients"), step(devices), step(one_cpu()), strict=True):
        yield Measurement(label, relative_error(got, want), _FLOAT32)


CHECKS: dict[str, Callable[[], Iterator[Measurement]]] = {
    **{family: functools.partial(check_family, family) for family in MODELS},
    "attention": check_attention,
    "int8": check_int8,
    "training": check_training,
}


def run_check(name: str) -> Check:
    try:
        measures = list(CHECKS[name]())
    except Exception as error:  # Whatever a compiler or a driver raises is the finding.
        return Check(name, False, f"{type(error).__name__}: {str(error)[:500]}")
    details = (
        f"{label} {error:.1e}" + ("" if error <= limit else f", over the limit of {limit:g}")
        for label, error, limit in measures
    )
    return Check(name, all(measure.error <= measure.limit for measure in measures), "; ".join(details))


def _load(family: str, dtype: str, devices: Devices | None = None, quant: Quant | None = None) -> Runner:
    devices = devices or Devices.choose(None, False, None)
    return Runner(open_checkpoint(MODELS[family]), np.dtype(dtype), None, devices, quant)


def _largest_error(runner: Runner, reference: Runner) -> float:
    uses = runner.checkpoint.uses
    media: Any = {kind: file for kind, file in _MEDIA.items() if kind in uses}
    prepared = {kind: reference.prepare_media(kind, file) for kind, file in media.items()}
    results: list[Callable[[Runner], Any]] = [
        functools.partial(Runner.embed, media=[medium]) for medium in prepared.values()
    ]
    if "segment" in uses:
        results.append(functools.partial(Runner.segmentation_logits, pictures=[prepared["image"]]))
    if "decode" in uses:
        results.append(functools.partial(Runner.reconstruct, codes=reference.encode([prepared["image"]])))
    errors = [relative_error(result(runner), result(reference)) for result in results]
    if "generate" in uses:
        # Tokens drawn almost at random, whose probabilities show an error better than those of sure answers.
        *_, (generation, _) = runner.stream("What is this?", False, media | {"temperature": 100, "max_new_tokens": 16})
        reply = generation.reply
        prompt = reference.prompt("What is this?", request=media)
        whole = dataclasses.replace(prompt, token_ids=(*prompt.token_ids, *reply.token_ids))
        (scores,) = reference.session(1).score([whole])
        errors.append(relative_error(reply.logprobs, scores.logprobs[-len(reply.logprobs) :]))
    return float(np.max(errors))


def _with_gradients(attention: Callable[..., jax.Array]) -> jax.stages.Wrapped:
    def run(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        result, backward = jax.vjp(attention, *arrays)
        return result, *backward(jnp.cos(result))

    return jax.jit(run)


def main(file: Path) -> None:
    def tell(**event: Any) -> None:
        with file.open("a") as events:
            events.write(json.dumps(event) + "\n")

    tell(checks=len(CHECKS))
    devices = jax.local_devices()
    tell(devices=[{"id": device.id, "platform": device.platform, "kind": device.device_kind} for device in devices])
    for name in CHECKS:
        tell(begun=name)
        tell(check=dataclasses.asdict(run_check(name)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
