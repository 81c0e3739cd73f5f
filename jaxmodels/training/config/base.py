"""How a setting is declared and checked, and how flat keywords map to nested sections and back."""

import math
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NoReturn, Self

import numpy as np
import pydantic
from pydantic import BeforeValidator, Field, SkipValidation, WrapValidator
from pydantic.fields import FieldInfo

from jaxmodels.errors import InputError
from jaxmodels.settings import split_names

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def expects(cure: str) -> WrapValidator:
    """Words a type's refusals: "--FLAG is VALUE. Give CURE." """

    def validate(value: Any, check: pydantic.ValidatorFunctionWrapHandler) -> Any:
        try:
            return check(value)
        except pydantic.ValidationError:
            raise ValueError(cure) from None

    return WrapValidator(validate)


def _whole_steps(steps: Any) -> Any:
    """Takes a float such as 1e3 for the whole number that it is, and infinity for never."""
    if steps == math.inf:
        return sys.maxsize
    return int(steps) if isinstance(steps, float) and steps.is_integer() else steps


def as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _sorted_names(names: Any) -> tuple[str, ...]:
    return tuple(sorted(set(split_names(names)) - {""}))


Count = Annotated[int, Field(strict=True, ge=1), expects("a whole number of at least 1")]
CountOrZero = Annotated[int, Field(strict=True, ge=0), expects("a whole number of at least 0")]
Positive = Annotated[float, Field(strict=True, gt=0, le=_LARGEST_FLOAT32), expects("a finite number above 0")]
NonNegative = Annotated[float, Field(strict=True, ge=0, le=_LARGEST_FLOAT32), expects("a finite number of at least 0")]
Share = Annotated[float, Field(strict=True, ge=0, lt=1), expects("a share of at least 0 and below 1")]
Interval = Annotated[Count, BeforeValidator(_whole_steps)]
OneOrSeveral = Annotated[tuple[Any, ...], BeforeValidator(as_tuple)]
NameList = Annotated[tuple[str, ...], BeforeValidator(split_names)]
"""Names in a list, or in one string with commas."""
NameSet = Annotated[tuple[str, ...], BeforeValidator(_sorted_names)]
"""The same, where their order means nothing."""
Location = Annotated[str, BeforeValidator(os.fspath)]
"""A path, a URL or a name, as a string."""
PathOrName = SkipValidation[str | os.PathLike[str]]
"""The same, as it was given. A `Path` always means a local file, where a string may be a hub id."""


@dataclass(frozen=True)
class Flag:
    """How a setting appears on the command line."""

    help: str
    shown_default: str | None
    click_options: Mapping[str, Any]


def setting(
    default: Any,
    help: str | None = None,
    *,
    keyword: str | None = None,
    shown_default: str | None = None,
    **click_options: Any,
) -> Any:
    """Declares a field of a section. With `help`, `finetune` and `plan` get a flag for it.

    `keyword` is its flat name in Python, in `run.json` and as a flag, if that is not the field's own name.
    `shown_default` is for a default that depends on the model or on other settings.
    """
    field: Any = Field(default, validation_alias=keyword)
    if help:
        field.metadata.append(Flag(help, shown_default, click_options))
    return field


class Section(pydantic.BaseModel):
    """Some settings that belong together. A field is a setting, or a further section."""

    model_config = pydantic.ConfigDict(frozen=True, arbitrary_types_allowed=True, defer_build=True)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Builds the section from flat keywords, of which it reads only its own. None stands for the default."""
        values = {keyword: _plain(keywords[keyword]) for keyword in cls.given_among(keywords)}
        for name, section in cls.sections(keywords).items():
            values[name] = section.from_keywords(keywords)
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            _refuse_first(error, values)

    @classmethod
    def sections(cls, keywords: Mapping[str, Any]) -> dict[str, type["Section"]]:
        """Returns the class of each nested section. A subclass may choose one by the keywords."""
        return {name: kind for name, field in cls.model_fields.items() if (kind := _section_type(field))}

    @classmethod
    def own_settings(cls) -> Iterator[tuple[str, str, FieldInfo]]:
        """Yields the keyword, the attribute's name and the field of each setting, but for those of nested sections."""
        for name, field in cls.model_fields.items():
            if not _section_type(field):
                yield str(field.validation_alias or name), name, field

    @classmethod
    def given_among(cls, keywords: Mapping[str, Any]) -> list[str]:
        """Lists this section's keywords that have a value. A repeatable flag that is left out gives an empty tuple."""
        given = []
        for keyword, _, field in cls.own_settings():
            value = keywords.get(keyword)
            is_empty = field.default == () and isinstance(value, list | tuple) and not value
            if value is not None and not is_empty:
                given.append(keyword)
        return given

    def as_keywords(self) -> dict[str, Any]:
        return {keyword: getattr(self, name) for keyword, name, _ in self.own_settings()}

    def was_given(self, name: str) -> bool:
        return name in self.model_fields_set

    def replace(self, **changes: Any) -> Self:
        assert changes.keys() <= type(self).model_fields.keys(), changes
        return self.model_copy(update=changes)

    def with_defaults(self, **defaults: Any) -> Self:
        """Replaces those of these settings that the user has not given."""
        return self.replace(**{name: value for name, value in defaults.items() if not self.was_given(name)})


def flag_name(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def refuse(keyword: str, value: object, cure: str) -> NoReturn:
    raise InputError(f"{flag_name(keyword)} is {value!r:.80}. Give {cure}.") from None


def _section_type(field: FieldInfo) -> type[Section] | None:
    kind = field.annotation
    return kind if isinstance(kind, type) and issubclass(kind, Section) else None


def _plain(value: Any) -> Any:
    """A NumPy scalar becomes Python's own, which JSON can hold."""
    return value.item() if isinstance(value, np.generic) else value


def _refuse_first(error: pydantic.ValidationError, values: Mapping[str, Any]) -> NoReturn:
    problem = error.errors()[0]
    context = problem.get("ctx", {})
    cause = context.get("error")
    if isinstance(cause, InputError):  # A validator's own message.
        raise cause from None
    if cause:  # From `expects`.
        cure = str(cause)
    elif "expected" in context:  # The choices of a `Literal`.
        cure = context["expected"].replace("'", "")
    else:
        cure = problem["msg"].removeprefix("Input should be ")
    keyword = str(problem["loc"][0])
    refuse(keyword, values[keyword], cure)
