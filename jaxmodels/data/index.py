"""Checks a data set once, and then reads it a row at a time. Memory holds only a few numbers for each row."""

import functools
import hashlib
import io
import json
import operator
import zipfile
import zlib
from array import array
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

import numpy as np

from jaxmodels.data.checking import Findings, check_rows
from jaxmodels.data.examples.shapes import MediaShapes, media_shapes
from jaxmodels.data.rows import media_files
from jaxmodels.data.rows.row import Row
from jaxmodels.data.sources.opening import Rows
from jaxmodels.errors import InputError, first_few
from jaxmodels.inputs.media import Media
from jaxmodels.parallel import hosts

_ENTRY = np.dtype([(name, np.int64) for name in ("number", "length", "has_text", "shapes")])


class Example(Protocol):
    """What the index notes of each row. An objective's examples have these properties, and others of their own."""

    @property
    def length(self) -> int: ...

    @property
    def has_text(self) -> bool:
        """Whether it is plain text, or a picture with a caption."""

    @property
    def media(self) -> Sequence[Media]: ...


@dataclass(frozen=True)
class Index:
    """What the check of the rows has found. A run keeps it, so that a resume need not check them again."""

    digest: str
    """That of the rows."""
    entries: np.ndarray
    """One for each good row. Its `shapes` is a position in the list below."""
    shapes: list[MediaShapes]
    files: list[tuple[int, str]]
    """Each media file's name, after the number of a row that names it."""
    stamps: np.ndarray
    findings: Findings
    classes: list[int] = field(default_factory=list)
    """For examples that have `classes`: a number for each entry, with the bits of those set."""
    most_targets: np.ndarray | None = None
    """For each entry, the most targets in a sequence of it. An index may lack these, and its lengths bound them."""
    thinks: bool | None = None
    """The chat template's switch for thinking, if all the rows have it alike. A run's record keeps it, and not this."""

    @classmethod
    def build(cls, rows: Rows, make_example: Callable[[Row], Example]) -> Self:
        """Checks every row. Each host tokenises and decodes only its share."""

        def summary(number: int) -> tuple[Row, tuple[int, bool, str, int, int]]:
            example = make_example(row := rows[number])
            key = json.dumps(media_shapes(example.media), sort_keys=True)
            switches.add(getattr(example, "thinks", None))
            bits = sum(1 << each for each in getattr(example, "classes", ()))
            return row, (example.length, example.has_text, key, bits, getattr(example, "most_targets", example.length))

        findings = Findings()
        entries = array("q")
        shapes = dict[str, int]()
        files = []
        classes: list[tuple[int, int]] = []
        most_targets = array("q")
        switches: set[bool | None] = set()
        checked = check_rows(hosts.share_of(len(rows)), summary, findings, rows.options.workers)
        for number, row, (length, has_text, key, bits, targets) in checked:
            most_targets.append(targets)
            entries.extend((number, length, has_text, shapes.setdefault(key, len(shapes))))
            files += [(number, name) for name in row.files]
            classes += [(number, bits)] if bits else []
        shares = hosts.gather([vars(findings), entries.tolist(), list(shapes), files, most_targets.tolist(), classes])
        found = {switch for own in hosts.gather(list(switches)) for switch in own} - {None}
        return replace(cls._joined(rows, shares), thinks=found.pop() if len(found) == 1 else None)

    @classmethod
    def _joined(cls, rows: Rows, shares: list[Any]) -> Self:
        """Joins the hosts' shares into an index that does not depend on how many there are."""
        findings = Findings()
        tables = []
        files = []
        keys = sorted({key for _, _, own_keys, *_ in shares for key in own_keys})
        for own_findings, entries, own_keys, own_files, *_ in shares:
            findings.add(**own_findings)
            tables.append(table := np.array(entries, np.int64).view(_ENTRY))
            table["shapes"] = np.searchsorted(keys, own_keys)[table["shapes"]]
            files += [(number, name) for number, name in own_files]
        entries = np.concatenate(tables)
        files = sorted(files)
        order = entries["number"].argsort()
        entries = entries[order]
        most_targets = np.array([count for *_, counts, _ in shares for count in counts], np.int64)[order]
        bits = {number: each for *_, own_classes in shares for number, each in own_classes}
        classes = [bits.get(number, 0) for number in entries["number"].tolist()] if bits else []
        shapes = [*map(json.loads, keys)]
        return cls(rows.digest, entries, shapes, files, _stamps(rows, files), findings, classes, most_targets)

    def to_bytes(self) -> bytes:
        rest = json.dumps([self.digest, self.shapes, self.files, vars(self.findings)]).encode()
        file = io.BytesIO()
        texts = {"rest": rest, "classes": json.dumps(self.classes).encode()}
        arrays: dict[str, Any] = {name: np.frombuffer(text, np.uint8) for name, text in texts.items()}
        if self.most_targets is not None:
            arrays["most_targets"] = self.most_targets
        np.savez_compressed(file, entries=self.entries, stamps=self.stamps, **arrays)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self | None:
        """Returns None for a damaged file, since the rows can be checked again."""
        try:
            with np.load(io.BytesIO(content)) as arrays:
                digest, shapes, files, found = json.loads(arrays["rest"].tobytes())
                (findings := Findings()).add(**found)
                classes = json.loads(arrays["classes"].tobytes()) if "classes" in arrays else []
                most_targets = arrays.get("most_targets")
                return cls(digest, arrays["entries"], shapes, files, arrays["stamps"], findings, classes, most_targets)
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError):
            return None

    def change_in(self, rows: Rows) -> str | None:
        """Says what is no longer as it was when the rows were checked, without decoding anything."""
        if rows.digest != self.digest:
            return f"the rows of {rows.name}, or their --columns, have changed"
        changed = dict.fromkeys(
            self.files[each][1] for each in np.flatnonzero(_stamps(rows, self.files) != self.stamps)
        )
        return f"media of {rows.name} have changed or gone: {first_few(changed)}" if changed else None


def _stamps(rows: Rows, files: Sequence[tuple[int, str]]) -> np.ndarray:
    return media_files.stamps([media_files.location(rows.folder(number), name) for number, name in files])


class IndexedDataset:
    """The good rows of a source, or some of them, numbered from 0."""

    def __init__(
        self, rows: Rows, make_example: Callable[[Row], Example], index: Index, entries: np.ndarray | None = None
    ) -> None:
        self.rows = rows
        self.index = index
        self.source = rows.name
        self._make_example = make_example
        self._entries = index.entries if entries is None else entries
        self.lengths = self._entries["length"]
        self.has_text = self._entries["has_text"].astype(bool)
        self.shape_ids = self._entries["shapes"]
        """Each row's position in `index.shapes`."""
        self.example: Callable[[int], Any] = functools.lru_cache(maxsize=16)(self._example)
        self.seen = np.zeros(0, np.int64)
        """The keys of the pieces that an earlier run has just trained on."""
        self._pool = ThreadPoolExecutor(rows.options.workers)

    @classmethod
    def checked(cls, rows: Rows, make_example: Callable[[Row], Example], index: Index | None = None) -> Self:
        """Checks the rows, unless their index is given, and reports what was found."""
        index = index or Index.build(rows, make_example)
        index.findings.report(rows)
        return cls(rows, make_example, index)

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def media_kinds(self) -> list[str]:
        """The kinds of media, in the order in which the rows first have them."""
        ids, firsts = np.unique(self.shape_ids, return_index=True)
        return list(dict.fromkeys(kind for each in ids[firsts.argsort()] for kind in self.index.shapes[each]))

    @property
    def fingerprint(self) -> str:
        """A digest of the rows, their media and their token counts. Moving the files does not change it."""
        parts = self.index.digest.encode(), self.index.stamps.tobytes(), self._entries.tobytes()
        return hashlib.sha256(b"".join(parts)).hexdigest()[:16]

    @property
    def most_targets(self) -> np.ndarray:
        """For each row, a bound on the targets in a sequence of it."""
        return self.lengths if self.index.most_targets is None else self.index.most_targets[self._places_in_index]

    @property
    def _places_in_index(self) -> np.ndarray:
        return np.searchsorted(self.index.entries["number"], self._entries["number"])

    def absent_classes(self, count: int) -> list[int]:
        """Lists the classes that none of these rows has. An index from before they were noted knows of none."""
        if not self.index.classes:
            return []
        bits = functools.reduce(operator.or_, (self.index.classes[place] for place in self._places_in_index), 0)
        return [number for number in range(count) if not bits >> number & 1]

    def keys(self, numbers: np.ndarray, starts: np.ndarray | int = 0) -> np.ndarray:
        """Names pieces by their rows' places in the source and their first tokens, whatever has been held out."""
        return (self._entries["number"][numbers] << 32) + starts

    def row(self, number: int) -> Row:
        return self.rows[int(self._entries["number"][number])]

    def examples(self, numbers: Collection[int]) -> dict[int, Any]:
        """Makes these rows' examples in the worker threads."""
        return dict(zip(distinct := dict.fromkeys(numbers), self.in_workers(self.example, distinct), strict=True))

    def in_workers(self, function: Callable[[int], Any], numbers: Iterable[int]) -> list[Any]:
        return list(self._pool.map(function, numbers))

    def split(self, share: float, seed: int) -> tuple[Self, Self]:
        """Returns the rows to train on, and a random share of them that is held out."""
        if (count := max(round(share * len(self)), 1)) >= len(self):
            raise InputError(
                f"{self.source} has too few rows ({len(self)}) for --validation-split {share:g}. Give more rows, a "
                "smaller share, or --validation-data."
            )
        held_out = np.random.default_rng(seed).permutation(len(self)) < count
        part = functools.partial(type(self), self.rows, self._make_example, self.index)
        return part(self._entries[~held_out]), part(self._entries[held_out])

    def _example(self, number: int) -> Example:
        example = self._make_example(row := self.row(number))
        if example.length != self.lengths[number]:
            raise InputError(f"{row.place}: it has changed since it was checked. Restore it and its media.")
        return example
