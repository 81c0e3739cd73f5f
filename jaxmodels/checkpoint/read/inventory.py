"""Accounts for a checkpoint's tensors from their headers alone, and says what is wrong with them."""

import re
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from typing import NoReturn

from jaxmodels.checkpoint.sidecars import Sidecars
from jaxmodels.errors import InputError, first_few
from jaxmodels.formats import mlx
from jaxmodels.formats.tensor import LazyTensor, TensorSet, is_float
from jaxmodels.layers.projection.weight_types import QUANTIZED_TYPES, Int4Weight, array_names, type_of
from jaxmodels.layers.specs import LORA_NAMES
from jaxmodels.models.common.family import Family
from jaxmodels.models.tables.links import Link, WeightTable
from jaxmodels.settings import Settings


@dataclass(frozen=True)
class Inventory:
    """Stored tensors, compared with the weight table that links them to a model's variables."""

    name: str
    stored: TensorSet
    sidecars: Sidecars
    family: Family
    settings: Settings
    """Its config.json, or that of the released size which it matches."""
    table: WeightTable
    ignored: str | None = None
    """A pattern for the names of unused tensors that are too many to list."""

    @cached_property
    def tensors(self) -> dict[str, LazyTensor]:
        """The stored tensors, with MLX's quantised weights presented as plain floats."""
        tensors = dict(self.stored.tensors)
        for name, inputs in self._mlx_inputs.items():
            scales, biases = (tensors.pop(companion, None) for companion in mlx.companions(name))
            if scales and not is_float(scales.dtype):
                raise InputError(f"{scales.file}: {name} has {scales.dtype} scales. {mlx.NOT_AFFINE}")
            if scales and biases:
                tensors[name] = mlx.unpacked(name, tensors[name], scales, biases, inputs)
        return tensors

    @cached_property
    def _mlx_inputs(self) -> dict[str, int]:
        """The number of inputs of each weight that MLX has quantised, which it stores as uint32."""
        quantized = {name for name, tensor in self.stored.tensors.items() if tensor.dtype == "uint32"}
        return {link.name: link.stored_shape[-1] for link in self.table if link.name in quantized}

    @cached_property
    def missing(self) -> list[str]:
        needed = [link.name for link in self.table if link.part in self.parts and not (link.unused or link.default)]
        for name in self._mlx_inputs:
            needed += mlx.companions(name)
        return [name for name in dict.fromkeys(needed) if name not in self.stored.tensors]

    @cached_property
    def present(self) -> list[Link]:
        return [link for link in self.table if link.name in self.tensors]

    @cached_property
    def parts(self) -> list[str]:
        stored_parts = {link.part for link in self.present if not link.unused}
        return [part for part in self.family.parts if part in stored_parts]

    @cached_property
    def unexpected(self) -> list[str]:
        unknown = self.tensors.keys() - {link.name for link in self.table}
        return sorted(name for name in unknown if not (self.ignored and re.match(self.ignored, name)))

    @cached_property
    def misshapen(self) -> list[Link]:
        return [link for link in self.present if not link.unused and not link.fits(self.tensors[link.name].shape)]

    @property
    def quantized_type(self) -> str | None:
        """The name of the narrowest weight type that it holds, such as "int8", or None if it is all float."""
        stored_types = set()
        for name, tensor in self.tensors.items():
            weight_type = type_of(tensor.dtype)
            if weight_type and all(array in self.tensors for array in array_names(weight_type, name)):
                stored_types.add(weight_type)
        return next((name for name, weight_type in QUANTIZED_TYPES.items() if weight_type in stored_types), None)

    @property
    def parameters(self) -> int:
        """How many values it stores. A byte of a 4-bit weight holds two."""
        count = sum(tensor.size for tensor in self.tensors.values())
        if self.quantized_type == "int4":
            count += sum(tensor.size for tensor in self.tensors.values() if type_of(tensor.dtype) is Int4Weight)
        return count

    @property
    def has_adapters(self) -> bool:
        return any(name.endswith(LORA_NAMES) for name in self.tensors)

    def require(self, part: str) -> None:
        if part not in self.parts:
            self.refuse_renamed_tensors()
            held = " and ".join(self.parts)
            in_mmproj = self.stored.format == "gguf" and self.parts == ["decoder"]
            cure = "Put its mmproj file in the same folder" if in_mmproj else "Give a checkpoint that has them"
            raise InputError(f"{self.name} has no {part} weights, only {held}. {cure}.")

    def refuse_renamed_tensors(self) -> None:
        """Refuses tensors that differ from this model's only in their prefix, which no other config would mend."""
        absent = {link.name for link in self.table if not link.unused and link.name not in self.stored.tensors}
        wanted = {_without_prefix(name): name for name in sorted(absent)}
        twins = {name: wanted[tail] for name in self.unexpected if (tail := _without_prefix(name)) in wanted}
        if 2 * len(twins) > len(self.unexpected):
            stored, expected = max(twins.items(), key=lambda pair: SequenceMatcher(None, *pair).quick_ratio())
            raise InputError(
                f"{self.name} names its tensors in a way that is not read: it has {stored} where a {self.family.name} "
                f"model has {expected}, and {len(twins) - 1} more like it. Another tool has renamed them. Give the "
                "model as transformers saves it, or rename the tensors."
            )

    def check(self) -> None:
        """Refuses a checkpoint that does not match its config exactly."""
        self.refuse_renamed_tensors()
        cure = f"Check that the files are whole and that {self.settings.source} is this model's config."
        if method := self.settings.section("quantization_config").values.get("quant_method"):
            cure = (
                f"It is quantised by {method}. Of such exports, only the usual forms of FP8, NVFP4, GPTQ and AWQ load. "
                "Give the model that it came from."
            )
        # An MLX weight that lacks its scales keeps its bit-packed shape, and the missing tensor is the real fault.
        if self.misshapen and not (self._mlx_inputs and self.missing):
            self._refuse_shapes(cure)
        if self.missing:
            if not method:
                cure = f"Download or copy it again. If it is whole, it is not what {self.settings.source} describes."
            raise InputError(f"{self.name} lacks the tensor {first_few(self.missing)}. {cure}")
        if self.unexpected:
            raise InputError(f"{self.name} holds {first_few(self.unexpected)}, which the model cannot use. {cure}")

    def _refuse_shapes(self, cure: str) -> NoReturn:
        if all(sorted(self.tensors[link.name].shape) == sorted(link.stored_shape) for link in self.misshapen):
            cure = (
                "Only the order of the axes is wrong, as when one library's tensors are given another's names. "
                "Give the model as its own library saves it."
            )
        link = self.misshapen[0]
        tensor = self.tensors[link.name]
        more = f", and {len(self.misshapen) - 1} more differ" if len(self.misshapen) > 1 else ""
        raise InputError(
            f"{tensor.file}: tensor {link.name} has shape {list(tensor.shape)}, "
            f"not {list(link.stored_shape)}{more}. {cure}"
        )


def _without_prefix(name: str) -> str:
    """Strips what comes before a layer's number, which changes when another tool wraps the model in its modules."""
    numbered = re.search(r"[^.]+\.\d+\..*", name)
    return numbered[0] if numbered else ".".join(name.split(".")[-2:])
