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

from jaxmodels.api import Model
from jaxmodels.doctor.installation import Check
from jaxmodels.evaluation.suite import BUNDLED
from jaxmodels.layers import backend
from jaxmodels.layers.specs import Quant
from jaxmodels.sharding import Devices
from jaxmodels.training.api import make_recipe
from jaxmodels.training.batches import empty_batch
from jaxmodels.training.program import Program
from jaxmodels.training.trainee import plan_trainee
from jaxmodels.verification.compare import relative_error
from jaxmodels.weights.catalogue import FOLDER
from jaxmodels.weights.opening import open_checkpoint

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
_FLOAT32, _BFLOAT16, _INT8, _KERNEL = 1e-3, 0.06, 0.1, 0.03


class Measure(NamedTuple):
    label: str
    error: float
    limit: float


def one_cpu() -> Devices:
    return Devices.choose("data=1", False, 1, jax.local_devices(backend="cpu")[:1])


def all_devices() -> Devices:
    """With the weights split both ways, as far as the count of devices allows."""
    devices = jax.local_devices()
    return Devices.choose(f"fsdp=-1,tensor={2 - len(devices) % 2}", False, 1, devices)


def check_family(family: str) -> Iterator[Measure]:
    reference = _load(family, "float32", one_cpu())
    if jax.default_backend() != "cpu":
        yield Measure("float32", _largest_error(_load(family, "float32"), reference), _FLOAT32)
    yield Measure("bfloat16", _largest_error(_load(family, "bfloat16"), reference), _BFLOAT16)


def check_int8() -> Iterator[Measure]:
    """Products of integers, against the same rounding done in floats."""
    model, reference = _load("gemma4", "float32", quant="int8"), _load("gemma4", "float32", one_cpu(), "fake")
    yield Measure("against fake quantisation", _largest_error(model, reference), _INT8)


def check_attention() -> Iterator[Measure]:
    """Results and gradients with a window, packed examples and one key head, at the Gemmas' and Llamas' head sizes."""
    devices, tokens, window = all_devices(), 512, 200
    examples = np.tile(np.arange(tokens, dtype=np.int32) // 300, (devices.row_shards, 1))
    distance = np.arange(tokens)[:, None] - np.arange(tokens)
    mask = (examples[:, :, None] == examples[:, None]) & (distance >= 0) & (distance < window)
    for size in (128, 256, 512):
        shapes = [(len(examples), tokens, 4, size), *[(len(examples), 1, tokens, size)] * 2]
        arrays = [*map(np.random.default_rng(0).standard_normal, shapes)]
        fused = functools.partial(
            backend.attend_causally, examples=jnp.asarray(examples), window=window, scale=size**-0.5
        )
        with devices.scope():
            rounded = [each.astype(jnp.bfloat16) for each in arrays]
            lowered = _with_gradients(fused).lower(*rounded)
            got = jax.device_get(lowered.compile()(*rounded))
        with one_cpu().scope():
            plain = functools.partial(backend.attend, mask=mask, scale=size**-0.5)
            want = jax.device_get(_with_gradients(plain)(*(each.astype(np.float32) for each in rounded)))
        program = lowered.as_text()
        kernel = "splash" if "tpu_custom_call" in program else "cuDNN" if "__cudnn$" in program else "unfused"
        yield Measure(f"heads of {size} ({kernel})", np.max([*map(relative_error, got, want)]), _KERNEL)


def check_training() -> Iterator[Measure]:
    """The gradients too, since a partitioner can give the right loss without them."""
    devices, opened = all_devices(), open_checkpoint(MODELS["gemma4"])
    checkpoint, recipe = make_recipe(opened, steps=1, dtype="float32", batch_size=2 * devices.row_shards)
    tokens = np.random.default_rng(0).integers(5, 256, (recipe.batch_size, 129), np.int32)
    batch = empty_batch(recipe.batch_size, 128, {})._replace(tokens=tokens[:, :-1], targets=tokens[:, 1:])
    batch.positions[:] = np.arange(128)

    def step(devices: Devices) -> tuple[float, np.ndarray]:
        program = Program(plan_trainee(checkpoint, recipe, {}), recipe, devices)
        state, metrics = program.run(program.first_state(), program.load(program.abstract_frozen), batch, False)
        moments = optax.tree.get(state.optimizer, "mu")  # After one step, these are the gradients, scaled.
        return float(metrics.loss), np.concatenate([np.ravel(each) for each in jax.device_get(moments).values()])

    for label, got, want in zip((f"on {devices}, loss", "gradients"), step(devices), step(one_cpu()), strict=True):
        yield Measure(label, relative_error(got, want), _FLOAT32)


CHECKS: dict[str, Callable[[], Iterator[Measure]]] = {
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
    return Check(name, all(each.error <= each.limit for each in measures), "; ".join(details))


def _load(family: str, dtype: str, devices: Devices | None = None, quant: Quant | None = None) -> Model:
    devices = devices or Devices.choose(None, False, None)
    return Model(open_checkpoint(MODELS[family]), np.dtype(dtype), None, devices, quant)


def _largest_error(model: Model, reference: Model) -> float:
    uses = model._checkpoint.uses
    media: Any = {kind: file for kind, file in _MEDIA.items() if kind in uses}
    results: list[Callable[[Model], Any]] = [functools.partial(Model.embed, **{kind: media[kind]}) for kind in media]
    if "segment" in uses:
        results.append(lambda each: each._logits([each._media("image", media["image"])])[0])
    if "decode" in uses:
        results.append(functools.partial(Model.decode, codes=reference.encode(media["image"])))
    errors = [relative_error(result(model), result(reference)) for result in results]
    if "generate" in uses:
        # Tokens drawn almost at random, whose probabilities show an error better than those of sure answers.
        reply = model.generate("What is this?", temperature=100, max_new_tokens=16, **media)
        prompt = reference._prompt("What is this?", request=media)
        whole = dataclasses.replace(prompt, token_ids=(*prompt.token_ids, *reply.token_ids))
        (scores,) = reference._reader(1).score([whole])
        errors.append(relative_error(reply.logprobs, scores.logprobs[-len(reply.logprobs) :]))
    return float(np.max(errors))


def _with_gradients(attention: Callable[..., jax.Array]) -> Any:
    def run(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        result, backward = jax.vjp(attention, *arrays)
        return result, *backward(jnp.cos(result))

    return jax.jit(run)


def main(file: Path) -> None:
    def tell(**event: Any) -> None:
        with file.open("a") as events:
            events.write(json.dumps(event) + "\n")

    tell(checks=len(CHECKS))
    tell(devices=[{"id": each.id, "platform": each.platform, "kind": each.device_kind} for each in jax.local_devices()])
    for name in CHECKS:
        tell(begun=name)
        tell(check=dataclasses.asdict(run_check(name)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
