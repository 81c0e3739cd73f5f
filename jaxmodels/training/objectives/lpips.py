"""LPIPS (arXiv 1801.03924), a perceptual distance between pictures, and the files that its weights come in."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxmodels.checkpoint.read.fingerprint import weights_fingerprint
from jaxmodels.checkpoint.read.variables import stored_variables
from jaxmodels.errors import InputError, first_few
from jaxmodels.formats import read_tensors
from jaxmodels.formats.tensor import LazyTensor
from jaxmodels.layers.convolution import Conv
from jaxmodels.layers.variables import Constant
from jaxmodels.models.tables.links import WeightTable, convolution, link
from jaxmodels.parallel.sharding import constrain
from jaxmodels.training.reference import ReferenceModel

WHERE_FROM = (
    "Give it lpips_with_vgg.pth of FoundationVision/unitok_external, or give it twice: the `lpips` package's "
    "weights/v0.1/vgg.pth, and torchvision's or timm's VGG-16."
)
WIDTHS = (64, 128, 256, 512, 512)

# torchvision's number for the first layer of each stage, and those of the stage's convolutions.
_STARTS = (0, 4, 9, 16, 23)
_CONVOLUTIONS = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))
# ImageNet's mean and deviation, for pixels in -1..1.
_SHIFT = np.array([-0.030, -0.088, -0.188], np.float32)
_SCALE = np.array([0.458, 0.448, 0.450], np.float32)
# VGG's classifier in torchvision and in timm, and copies of the two constants above.
_UNUSED = re.compile(r"(classifier|pre_logits|head|scaling_layer)\..*|shift|scale_inv")


class _Stage(nnx.Module):
    def __init__(self, widths: Sequence[int], *, rngs: nnx.Rngs) -> None:
        self.layers = nnx.List([Conv(*pair, 3, bias=True, rngs=rngs) for pair in itertools.pairwise(widths)])
        self.channel_weights = Constant(jnp.zeros(widths[-1]))

    def __call__(self, x: Array) -> Array:
        for layer in self.layers:
            x = constrain(jax.nn.relu(layer(x.astype(layer.kernel.dtype))))
        return x


class Lpips(nnx.Module):
    def __init__(self, *, rngs: nnx.Rngs) -> None:
        self.stages = nnx.List([_Stage(_widths(stage), rngs=rngs) for stage in range(len(WIDTHS))])

    def __call__(self, pictures: Array, targets: Array) -> Array:
        """Returns the float32 distance [B] between each pair of pictures [B, height, width, 3] in -1..1."""
        # Two passes and not one over both, so that the backward pass is spent only on `pictures`.
        pairs = zip(self.stages, self._features(pictures), self._features(targets), strict=True)
        return jnp.stack([_distance(stage.channel_weights[...], *pair) for stage, *pair in pairs]).sum(axis=0)

    def _features(self, pixels: Array) -> list[Array]:
        features = [self.stages[0]((pixels - _SHIFT) / _SCALE)]
        for stage in self.stages[1:]:
            features.append(stage(nnx.max_pool(features[-1], (2, 2), (2, 2))))
        return features


@jax.checkpoint  # Its float32 copies would take more memory than all of VGG's activations.
def _distance(channel_weights: Array, first: Array, second: Array) -> Array:
    def unit(x: Array) -> Array:
        # UniTok's epsilon. The `lpips` package adds its own outside the root, which has no gradient at zero.
        return x * jax.lax.rsqrt(jnp.square(x).sum(axis=-1, keepdims=True) + 1e-9)

    differences = unit(first.astype(jnp.float32)) - unit(second.astype(jnp.float32))
    return (channel_weights * jnp.square(differences)).sum(axis=-1).mean(axis=(1, 2))


class LpipsWeights:
    """The tensors of one or several files, checked by their headers, under torchvision's and `lpips`'s names."""

    def __init__(self, files: Sequence[str]) -> None:
        self._table = _table()
        self._tensors = dict[str, LazyTensor]()
        self.unused: list[str] = []
        for file in files:
            self._add(file)
        if missing := [link.name for link in self._table if link.name not in self._tensors]:
            what = "LPIPS's linear layers" if missing[0].startswith("lin") else "VGG-16's convolutions"
            raise InputError(f"--lpips {' and '.join(files)} lacks {what}: {first_few(missing)}. {WHERE_FROM}")

    def network(self) -> ReferenceModel:
        module = nnx.eval_shape(lambda: Lpips(rngs=nnx.Rngs(0)))
        return ReferenceModel(module, dict(stored_variables(self._table, self._tensors)))

    def fingerprint(self) -> str:
        """A digest of the values, whichever files they came in."""
        return weights_fingerprint(self._tensors, "lpips")

    def _add(self, file: str) -> None:
        if not Path(file).exists():
            raise InputError(f"--lpips {file} does not exist. {WHERE_FROM}")
        links = {link.name: link for link in self._table}
        for stored, tensor in read_tensors(Path(file)).tensors.items():
            if _UNUSED.fullmatch(stored):
                self.unused.append(stored)
                continue
            name = _usual_name(stored)
            if name not in links or not links[name].fits(tensor.shape):
                raise InputError(
                    f"--lpips {file} holds {stored} of shape {list(tensor.shape)}, which LPIPS on VGG-16 does not "
                    f"have. {WHERE_FROM}"
                )
            twin = self._tensors.setdefault(name, tensor)
            if twin is not tensor and not _are_equal(twin, tensor):
                raise InputError(f"{twin.file} and {tensor.file} have different values for {name}. Give --lpips one.")


def _are_equal(first: LazyTensor, second: LazyTensor) -> bool:
    return np.array_equal(first.read().ravel(), second.read().ravel())


def _usual_name(name: str) -> str:
    if match := re.fullmatch(r"lin(?:s\.)?(\d)\.model\.[01]\.weight", name):
        return f"lin{match[1]}.model.1.weight"
    if match := re.fullmatch(r"net\.slice([1-5])\.(\d+)\.(\w+)", name):
        start = _STARTS[int(match[1]) - 1]
        number = int(match[2])
        # `lpips` keeps torchvision's numbers within each slice, and UniTok's file counts from zero in each.
        return f"features.{number + start if number < start else number}.{match[3]}"
    return name


def _widths(stage: int) -> list[int]:
    """Returns the channels of a stage's input, and of each of its convolutions."""
    return [(3, *WIDTHS)[stage], *[WIDTHS[stage]] * len(_CONVOLUTIONS[stage])]


def _table() -> WeightTable:
    table: WeightTable = []
    for stage, numbers in enumerate(_CONVOLUTIONS):
        for layer, pair in enumerate(itertools.pairwise(_widths(stage))):
            table += convolution(f"stages.{stage}.layers.{layer}", f"features.{numbers[layer]}", (3, 3, *pair))
        table += link(f"stages.{stage}.channel_weights", (WIDTHS[stage],), f"lin{stage}.model.1.weight", "C -> 1C11")
    return table
