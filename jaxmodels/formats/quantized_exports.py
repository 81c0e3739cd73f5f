"""Presents the weights of FP8, NVFP4, GPTQ, AWQ and AutoRound exports as plain floats, worked out as they are read.

Each export keeps a weight as a few tensors whose names share its module's.
Axes: O outputs, I inputs, G groups of inputs.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import ml_dtypes
import numpy as np

from jaxmodels.errors import InputError
from jaxmodels.formats.mlx import unpack_bits
from jaxmodels.formats.tensor import LazyTensor, RowReader, Shape, TensorSet
from jaxmodels.progress import log
from jaxmodels.settings import Settings

_FOR_ACTIVATIONS = re.compile(r"[._](input_(global_)?scale(_ub)?|input_zero_point|activation_scale|[qkv]_scale)$")
_EIGHT_BITS = ("float8_e4m3fn", "float8_e5m2", "int8")
# Where each of eight neighbouring outputs lies in one of AWQ's words.
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
# What to add to the zeros in GPTQ's layout, whose first version stores each less one.
_GPTQ_OFFSETS = {"gptq": 1, "gptq_v2": 0}
_AUTO_ROUND_OFFSETS = {
    "auto_round:auto_gptq": 1,
    "auto_round:gptq": 1,
    "auto": 1,
    "auto_round": 0,
    "auto_round:gptqmodel": 0,
}
_AUTO_ROUND_AWQ = ("auto_round:auto_awq", "auto_round:awq")


def expanded(stored: TensorSet, settings: Settings) -> TensorSet:
    """`settings` are the config's `quantization_config`. The loader refuses any weight that this leaves as it is."""
    export = _Export(dict(stored.tensors), settings)
    if not (weights := dict(export.weights())):
        return stored
    rest = {name: tensor for name, tensor in export.tensors.items() if not _FOR_ACTIVATIONS.search(name)}
    log.warning(
        "%d quantised weights are expanded as they load, and take the memory of --dtype or --quant.%s",
        len(weights),
        " Activations stay in float, so their scales are not used." if len(rest) < len(export.tensors) else "",
    )
    return replace(stored, tensors=rest | weights, is_expanded=True)


class _Export:
    def __init__(self, tensors: dict[str, LazyTensor], settings: Settings) -> None:
        self.tensors = tensors
        """The tensors that no weight has taken yet."""
        self._settings = settings
        groups = settings.section("config_groups")
        self._schemes = [groups.section(name).section("weights") for name in groups.values]

    def weights(self) -> Iterator[tuple[str, LazyTensor]]:
        for name, tensor in list(self.tensors.items()):
            weight = re.sub(r"\.qweight$", ".weight", name).removesuffix("_packed")
            if reader := self._reader_for(name, weight, tensor.dtype.name):
                del self.tensors[name]
                shape, read_rows = reader(weight, tensor)
                yield weight, LazyTensor(shape, np.dtype(np.float32), tensor.file, read_rows)

    def _reader_for(
        self, name: str, weight: str, dtype: str
    ) -> Callable[[str, LazyTensor], tuple[Shape, RowReader]] | None:
        def has(*suffixes: str) -> bool:
            return any(weight + suffix in self.tensors for suffix in suffixes)

        if dtype == "uint8" and has("_scale_2", "_global_scale"):
            return self._nvfp4
        if dtype in _EIGHT_BITS and has("_scale", "_scale_inv"):
            return self._eight_bits
        if dtype == "int32" and name != weight:
            return self._gptq_or_awq if name.endswith("qweight") else self._packed_integers
        return None

    def _take(self, *names: str) -> LazyTensor:
        """Removes and returns the first of these tensors that the export has."""
        for name in names:
            if name in self.tensors:
                return self.tensors.pop(name)
        raise InputError(f"The quantised export lacks the tensor {names[0]}. Download or copy it again.")

    def _eight_bits(self, name: str, values: LazyTensor) -> tuple[Shape, RowReader]:
        # Despite its name, `_scale_inv` multiplies too.
        scales = self._spread(name, self._take(f"{name}_scale", f"{name}_scale_inv"), values.shape)
        return values.shape, lambda start, stop: _rows(values, start, stop) * scales(start, stop)

    def _nvfp4(self, name: str, packed: LazyTensor) -> tuple[Shape, RowReader]:
        """Two floats to a byte, an FP8 scale for every 16, and one more scale for the whole weight."""
        shape = (*packed.shape[:-1], 2 * packed.shape[-1])
        divides = f"{name}_global_scale" in self.tensors
        group_scales = self._spread(name, self._take(f"{name}_scale"), shape)
        global_scale = self._spread(name, self._take(f"{name}_scale_2", f"{name}_global_scale"), shape)

        def read_rows(start: int, stop: int) -> np.ndarray:
            values = unpack_bits(packed.read_rows(start, stop), 4).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
            combine = np.divide if divides else np.multiply
            scales = combine(group_scales(start, stop), global_scale(start, stop))
            return values.reshape(-1, *shape[1:]) * scales

        return shape, read_rows

    def _packed_integers(self, name: str, words: LazyTensor) -> tuple[Shape, RowReader]:
        """How compressed-tensors stores the results of GPTQ and AWQ: levels [O, I], packed along I.

        Fused experts have a further axis in front.
        """
        widths = {scheme.integer("num_bits") for scheme in self._schemes if scheme.text("type", "") == "int"}
        if len(widths) != 1 or len(words.shape) not in (2, 3):
            self._settings.refuse("config_groups", "groups of one integer width, on plain projections")
        bits = widths.pop()
        scales = self._take(f"{name}_scale")
        self.tensors.pop(f"{name}_shape", None)
        zeros = self.tensors.pop(f"{name}_zero_point", None)
        order = self.tensors.pop(f"{name}_g_idx", None)
        shape = (*words.shape[:-1], words.shape[-1] * 32 // bits)
        _require(name, words, scales.shape[:-1] == shape[:-1] and not (order and len(shape) == 3))
        groups = self._groups(name, order, shape[-1], scales.shape[-1])

        def read_zeros(start: int, stop: int) -> np.ndarray | int:
            if not zeros:
                return 2 ** (bits - 1)
            if len(shape) == 2:
                return _levels(zeros.read().T, bits).T[start:stop]
            experts = zeros.read_rows(start, stop).reshape(-1, *zeros.shape[1:])
            return np.concatenate([_levels(expert.T, bits).T[: shape[1]] for expert in experts])

        def read_rows(start: int, stop: int) -> np.ndarray:
            levels = _levels(words.read_rows(start, stop).reshape(-1, words.shape[-1]), bits)
            row_scales = _rows(scales, start, stop).reshape(len(levels), -1)
            return _by_groups(levels, read_zeros(start, stop), row_scales, groups()).reshape(-1, *shape[1:])

        return shape, read_rows

    def _groups(self, name: str, order: LazyTensor | None, inputs: int, count: int) -> Callable[[], np.ndarray]:
        """Returns a reader of each input's group. Without a stored `order` they are runs, and the last may be short."""
        if order:
            return order.read
        module_settings = self._settings.section("extra_config").values.get(name.removesuffix(".weight"))
        stated = [*_group_sizes(module_settings), *_group_sizes(self._settings.values)]
        # A size of -1 means one group of all the inputs.
        candidates = [inputs if size < 1 else size for size in stated] or [inputs // count]
        fitting = (size for size in candidates if math.ceil(inputs / size) == count)
        size = inputs if count == 1 else next(fitting, None)
        if size is None:
            self._settings.refuse("group_size", f"one that makes {count} groups of the {inputs} inputs of {name}")
        return lambda: np.arange(inputs) // size

    def _zero_offset(self, is_gptq: bool) -> int:
        """Checks that the settings name the layout which the shapes show, and returns what to add to its zeros."""
        settings = self._settings
        settings.require_one_of("quant_method", "gptq", "awq", "auto-round", "auto_round")
        if "round" in settings.text("quant_method", ""):
            key = "packing_format" if "packing_format" in settings else "backend"
            settings.require_one_of(key, *(_AUTO_ROUND_OFFSETS if is_gptq else _AUTO_ROUND_AWQ))
            return _AUTO_ROUND_OFFSETS.get(settings.text(key, "auto"), 0)
        if not is_gptq:
            if settings.text("version", "gemm").lower() != "gemm":
                settings.refuse("version", '"gemm", which is AWQ\'s usual layout')
            return 0
        key = "checkpoint_format" if "checkpoint_format" in settings else "format"
        settings.require_one_of(key, *_GPTQ_OFFSETS)
        return _GPTQ_OFFSETS[settings.text(key, "gptq")]

    def _gptq_or_awq(self, name: str, words: LazyTensor) -> tuple[Shape, RowReader]:
        """Both hold levels [I, O], and scales and zeros [G, O]. GPTQ packs its levels along I, and AWQ along O."""
        module = name.removesuffix("weight")
        scales = self._take(f"{module}scales")
        zeros = self._take(f"{module}qzeros")
        order = self.tensors.pop(f"{module}g_idx", None)
        _require(name, words, len(words.shape) == len(scales.shape) == len(zeros.shape) == 2)
        outputs = scales.shape[1]
        bits = 32 * zeros.shape[1] // outputs
        is_gptq = words.shape[1] == outputs
        offset = self._zero_offset(is_gptq)
        if is_gptq:
            _require(name, words, bits in (2, 3, 4, 8))
        else:
            _require(name, words, bits == 4 and words.shape[1] == zeros.shape[1])
        inputs = words.shape[0] * 32 // bits if is_gptq else words.shape[0]
        groups = self._groups(name, order, inputs, scales.shape[0])

        def read_gptq(start: int, stop: int) -> np.ndarray:
            zero = (_levels(zeros.read(), bits)[:, start:stop] + offset) % 2**bits
            levels = _levels(words.read()[:, start:stop].T, bits)
            return _by_groups(levels, zero.T, scales.read()[:, start:stop].T, groups())

        def read_awq(start: int, stop: int) -> np.ndarray:
            def outputs_of(tensor: LazyTensor) -> np.ndarray:
                levels = _levels(tensor.read()[:, start // 8 : math.ceil(stop / 8)], bits)
                ordered = levels.reshape(len(levels), -1, 8)[..., _AWQ_ORDER].reshape(levels.shape)
                return ordered[:, start % 8 :][:, : stop - start].T

            return _by_groups(outputs_of(words), outputs_of(zeros), scales.read()[:, start:stop].T, groups())

        return (outputs, inputs), read_gptq if is_gptq else read_awq

    def _spread(self, name: str, scales: LazyTensor, shape: Shape) -> RowReader:
        """Returns a reader of scales that broadcast against a weight's rows. Each covers a row, a block, or all."""
        _require(name, scales, len(scales.shape) <= len(shape) and scales.dtype.kind not in "iu")
        counts = scales.shape + (1,) * (len(shape) - len(scales.shape))
        scales = scales.reshaped(counts)
        blocks = []
        for axis, (size, count) in enumerate(zip(shape, counts, strict=True)):
            # A block of the stated size may overhang the weight's end.
            stated = [block_shape[axis - len(shape)] for block_shape in self._block_shapes() if axis >= len(shape) - 2]
            fitting = [block for block in (*stated, size // count) if block and math.ceil(size / block) == count]
            _require(name, scales, bool(fitting))
            blocks.append(fitting[0])

        def read_rows(start: int, stop: int) -> np.ndarray:
            numbers = np.arange(start, stop) // blocks[0]
            values = _rows(scales, int(numbers[0]), int(numbers[-1]) + 1)[numbers - numbers[0]]
            for axis in range(1, len(shape)):
                if counts[axis] > 1:
                    values = values.take(np.arange(shape[axis]) // blocks[axis], axis)
            return values

        return read_rows

    def _block_shapes(self) -> list[Shape]:
        keys = [(self._settings, "weight_block_size")] + [(scheme, "block_structure") for scheme in self._schemes]
        return [settings.list_of(key, int, count=2) for settings, key in keys if key in settings]


def _require(name: str, tensor: LazyTensor, fits: bool) -> None:
    if not fits:
        raise InputError(
            f"{tensor.file}: the tensors of {name} fit no known form of FP8, NVFP4, GPTQ or AWQ. "
            "Check that the files are whole, or give the model that they came from."
        )


def _rows(tensor: LazyTensor, start: int, stop: int) -> np.ndarray:
    return tensor.read_rows(start, stop).reshape(-1, *tensor.shape[1:]).astype(np.float32)


def _levels(words: np.ndarray, bits: int) -> np.ndarray:
    """Unpacks each row of a matrix of words."""
    return unpack_bits(words, bits).reshape(len(words), -1).astype(np.int16)


def _group_sizes(settings: object) -> Iterator[int]:
    """Yields the model's `group_size`, and then those that the settings give for some of its layers."""
    if isinstance(settings, Mapping):
        size = settings.get("group_size")
        if type(size) is int:
            yield size
        for section in settings.values():
            yield from _group_sizes(section)


def _by_groups(levels: np.ndarray, zeros: np.ndarray | int, scales: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Expands levels [O, I] by zeros and scales [O, G]. `groups` [I] gives each input's."""
    return (levels - np.broadcast_to(zeros, scales.shape)[:, groups]) * scales.astype(np.float32)[:, groups]
