"""The limits of the first device, as XLA reaches them."""

import functools

import jax
import jax.numpy as jnp

from benchmarks.worker import Job, Timings, serve, timed
from jaxmodels.layers.backend import contract

# Dense bfloat16 FLOP/s from the makers' data sheets, by a part of JAX's name for the device.
PEAKS = {"TPU v4": 275e12, "TPU v5 lite": 197e12, "TPU v5p": 459e12, "TPU v6 lite": 918e12, "A100": 312e12}
PEAKS |= {"H100 80GB HBM3": 989e12, "H200": 989e12}


def limits(job: Job) -> Timings:
    device = jax.devices()[0]
    side, timings = 3072 if device.platform == "cpu" else 16_384, {}
    product = jax.jit(functools.partial(contract, "ij,jk->ik"))
    for dtype in ("float32", "bfloat16", "int8"):
        matrix = (3 * jax.random.normal(jax.random.key(0), (side, side))).astype(dtype)
        timings[dtype] = timed(lambda x=matrix: product(x, x).block_until_ready(), job) | {"flops": 2 * side**3}
    values, total = jnp.arange(1 << 29, dtype=jnp.float32).reshape(-1, 4096), jax.jit(lambda x: x.sum(axis=1))
    peak = next((rate for name, rate in PEAKS.items() if name in device.device_kind), None)
    about = {"platform": device.platform, "device": device.device_kind, "peak_flops": peak}
    timings["memory"] = timed(lambda: total(values).block_until_ready(), job) | {"bytes": values.nbytes, **about}
    return timings


if __name__ == "__main__":
    serve({"limits": limits}, "jax")
