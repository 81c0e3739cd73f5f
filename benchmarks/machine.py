"""The limits of the first device, as XLA reaches them."""

import functools

import jax
import jax.numpy as jnp

from benchmarks.worker import Job, Timings, serve, timed
from jaxmodels.layers.backend import contract
from jaxmodels.parallel.chips import chip_of


def limits(job: Job) -> Timings:
    device = jax.devices()[0]
    side = 3072 if device.platform == "cpu" else 16_384
    timings = {}
    product = jax.jit(functools.partial(contract, "ij,jk->ik"))
    for dtype in ("float32", "bfloat16", "int8"):
        matrix = (3 * jax.random.normal(jax.random.key(0), (side, side))).astype(dtype)
        timings[dtype] = timed(lambda x=matrix: product(x, x).block_until_ready(), job) | {"flops": 2 * side**3}
    values = jnp.arange(1 << 29, dtype=jnp.float32).reshape(-1, 4096)
    total = jax.jit(lambda x: x.sum(axis=1))
    chip = chip_of(device.device_kind)
    about = {"platform": device.platform, "device": device.device_kind, "peak_flops": chip and chip.peak_flops}
    timings["memory"] = timed(lambda: total(values).block_until_ready(), job) | {"bytes": values.nbytes, **about}
    return timings


if __name__ == "__main__":
    serve({"limits": limits}, "jax")
