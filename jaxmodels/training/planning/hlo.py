"""Reads the text of a compiled XLA program."""

import functools
import math
import re
from dataclasses import dataclass
from typing import Self

_HEADER = re.compile(r"(ENTRY )?%?([\w.-]+) \(.*\{\s*$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:,|$)")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+\w*)\[([\d,]*)\]")
_NAME = re.compile(r"%([\w.-]+)")


@dataclass(frozen=True)
class Instruction:
    name: str
    shape: str
    kind: str
    operands: list[str]
    line: str

    def find(self, pattern: str) -> str:
        """Returns what the pattern's group matches in the instruction's line, or nothing."""
        match = re.search(pattern, self.line)
        return match[1] if match else ""

    @property
    def scope(self) -> str:
        """JAX's named scopes round it."""
        return self.find(r'op_name="([^"]*)"')

    @property
    def is_host_transfer(self) -> bool:
        """Whether it copies to or from the host's memory, which is XLA's memory space 5."""
        return self.kind == "copy-start" and "S(5)" in self.shape

    @property
    def dtype(self) -> str:
        return self._arrays[0][0]

    @property
    def sides(self) -> list[int]:
        return self._arrays[0][1]

    @property
    def size(self) -> int:
        return math.prod(self.sides)

    @property
    def bytes(self) -> float:
        arrays = self._arrays
        if self.kind == "custom-call" and len(arrays) > 1:  # A library's last result is its workspace.
            arrays = [array for array in arrays if array[0] not in ("s8", "u8")]
        return sum(_bytes(*array) for array in arrays)

    @property
    def largest_array_bytes(self) -> float:
        return max(_bytes(*array) for array in self._arrays)

    @functools.cached_property
    def _arrays(self) -> list[tuple[str, list[int]]]:
        return [
            (dtype, [int(side) for side in sides.split(",") if side]) for dtype, sides in _ARRAY.findall(self.shape)
        ]


Computation = dict[str, Instruction]


@dataclass(frozen=True)
class Program:
    computations: dict[str, Computation]
    entry: Computation

    @classmethod
    def parse(cls, text: str) -> Self:
        computations: dict[str, Computation] = {}
        entry: Computation = {}
        current: Computation = {}
        for line in text.splitlines():
            if header := _HEADER.match(line):
                current = entry if header[1] else {}
                computations[header[2]] = current
            elif match := _INSTRUCTION.match(line):
                name, shape, kind, operands = match.groups()
                if kind == "fusion-start":  # Its shape is ((operands), result, context).
                    shape = shape.split("), ", 1)[1]
                    kind = "fusion"
                current[name] = Instruction(name, shape, kind, _NAME.findall(operands), line)
        return cls(computations, entry)

    def called(self, op: Instruction, attribute: str) -> Computation:
        return self.computations[op.find(rf"(?:{attribute})=%?([\w.-]+)")]

    def branches(self, conditional: Instruction) -> list[Computation]:
        listed = conditional.line.split("_computation", 1)[1].split("metadata")[0]
        return [self.computations[name] for name in _NAME.findall(listed)]


def _bytes(dtype: str, sides: list[int]) -> float:
    bits = 8 if dtype == "pred" else int(re.findall(r"\d+", dtype)[0])
    return bits * math.prod(sides) / 8
