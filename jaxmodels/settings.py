"""Typed access to JSON settings, with errors that name the file and the key."""

import json
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn, Self

from jaxmodels import limits
from jaxmodels.errors import InputError
from jaxmodels.files import read_json_object


def split_names(names: str | Iterable[str]) -> tuple[str, ...]:
    """Splits a flag such as "cat, dog", or takes a list."""
    return tuple(name.strip() for name in (names.split(",") if isinstance(names, str) else names))


@dataclass(frozen=True)
class Settings:
    """A JSON object. A getter without a default requires its key; null counts as absent."""

    values: Mapping[str, Any] = field(default_factory=dict)
    source: str = "the settings"
    prefix: str = ""

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(read_json_object(path), str(path))

    @classmethod
    def read_if_present(cls, path: Path) -> Self:
        return cls.read(path) if path.is_file() else cls({}, str(path))

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def __bool__(self) -> bool:
        return bool(self.values)

    def refuse(self, key: str, wanted: str) -> NoReturn:
        shown = json.dumps(self.values[key], default=repr)[:80] if key in self.values else "absent"
        raise InputError(f"{self.source}: `{self.prefix}{key}` is {shown}, but must be {wanted}.")

    def _get(self, key: str, default: Any, kinds: tuple[type, ...], wanted: str) -> Any:
        value = self.values[key] if key in self else default
        if type(value) not in kinds:
            self.refuse(key, wanted)
        return value

    def integer(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        wanted = f"a whole number of at least {least}"
        value = self._get(key, default, (int,), wanted)
        if key.endswith(("layers", "depth")) and value > limits.LAYERS:  # A weight table has links for each layer.
            self.refuse(key, f"at most {limits.LAYERS}")
        if value < least:
            self.refuse(key, wanted)
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = float(self._get(key, default, (int, float), "a number"))
        if math.isnan(value):
            self.refuse(key, "a number")
        return value

    def flag(self, key: str, default: bool) -> bool:
        return self._get(key, default, (bool,), "true or false")

    def text(self, key: str, default: str | None = None) -> str:
        return self._get(key, default, (str,), "a string")

    def list_of(self, key: str, kind: type, default: Any = None, *, count: int | None = None) -> tuple[Any, ...]:
        """Returns a list of `kind`. A lone value stands for every entry."""
        kinds = (int, float) if kind is float else (kind,)
        wanted = f"a list of {count or 'some'} {kind.__name__} values"
        value = self._get(key, default, (list, tuple, *kinds), wanted)
        entries = tuple(value) if isinstance(value, list | tuple) else (value,) * (count or 1)
        if any(type(entry) not in kinds for entry in entries) or count not in (None, len(entries)):
            self.refuse(key, wanted)
        return entries

    def section(self, key: str) -> Self:
        return type(self)(self._get(key, {}, (dict,), "an object"), self.source, f"{self.prefix}{key}.")

    def updated(self, values: Mapping[str, Any], *, without: Collection[str] = ()) -> Self:
        kept = {key: value for key, value in self.values.items() if key not in without}
        return type(self)({**kept, **values}, self.source, self.prefix)

    def require_one_of(self, key: str, *supported: Any) -> None:
        """Refuses an option that would change the model in a way that is not implemented."""
        if key in self and self.values[key] not in supported:
            self.refuse(key, f"{' or '.join(map(json.dumps, supported))}: nothing else is supported")
