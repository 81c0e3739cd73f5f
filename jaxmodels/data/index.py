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
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from jaxmodels.data.checking import Findings, check_rows
from jaxmodels.data.examples.shapes import MediaShapes, media_shapes
from jaxmodels.data.rows import media_files
from jaxmodels.data.rows.row import Row
from jaxmodels.data.sources.opening import Rows, SelectedRows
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


class _Summary(NamedTuple):
    """What is kept of a row's example."""

    length: int
    has_text: bool
    shapes: str
    """Its `MediaShapes`, as JSON."""
    class_bits: int
    most_targets: int
    thinks: bool | None

    @classmethod
    def of(cls, example: Example) -> Self:
        return cls(
            example.length,
            example.has_text,
            shapes=json.dumps(media_shapes(example.media), sort_keys=True),
            class_bits=sum(1 << number for number in getattr(example, "classes", ())),
            most_targets=getattr(example, "most_targets", example.length),
            thinks=getattr(example, "thinks", None),
        )


class _Share(NamedTuple):
    """What one host has found in its share of the rows. The hosts exchange these as JSON."""

    findings: dict[str, Any]
    entries: list[int]
    """The fields of `_ENTRY`, for one good row after another. Their `shapes` are positions in the list below."""
    shapes: list[str]
    files: list[tuple[int, str]]
    most_targets: list[int]
    class_bits: list[tuple[int, int]]
    """The number and the bits of each row that has classes."""
    thinking_switches: list[bool]


def _check_share(rows: Rows, numbers: range, make_example: Callable[[Row], Example], *, hidden: bool = False) -> _Share:
    def summarise(number: int) -> tuple[Row, _Summary]:
        row = rows[number]
        return row, _Summary.of(make_example(row))

    findings = Findings()
    entries = array("q")
    shape_ids: dict[str, int] = {}
    files = []
    most_targets = array("q")
    class_bits = []
    switches = set()
    for number, row, summary in check_rows(numbers, summarise, findings, rows.options.workers, hidden=hidden):
        shape_id = shape_ids.setdefault(summary.shapes, len(shape_ids))
        entries.extend((number, summary.length, summary.has_text, shape_id))
        files += [(number, name) for name in row.files]
        most_targets.append(summary.most_targets)
        if summary.class_bits:
            class_bits.append((number, summary.class_bits))
        if summary.thinks is not None:
            switches.add(summary.thinks)
    return _Share(
        vars(findings), entries.tolist(), list(shape_ids), files, most_targets.tolist(), class_bits, list(switches)
    )


@dataclass(frozen=True)
class Index:
    """What the check of the rows has found. A run keeps it, so that a resume need not check them again."""

    digest: str
    """The hash of the rows."""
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
        shares = hosts.gather(list(_check_share(rows, hosts.share_of(len(rows)), make_example)))
        return cls._joined(rows, [_Share(*fields) for fields in shares])

    @classmethod
    def build_alone(cls, rows: Rows, make_example: Callable[[Row], Example], *, hidden: bool) -> Self:
        """Checks every row on this host, as a thread must that runs beside the steps. It notes no media files."""
        share = _check_share(rows, range(len(rows)), make_example, hidden=hidden)
        return cls._joined(rows, [share._replace(files=[])])

    @classmethod
    def _joined(cls, rows: Rows, shares: list[_Share]) -> Self:
        """Joins the hosts' shares into an index that does not depend on how many there are."""
        all_shapes = sorted({shapes for share in shares for shapes in share.shapes})
        findings = Findings()
        entries_by_host = []
        for share in shares:
            findings.add(**share.findings)
            entries = np.array(share.entries, np.int64).view(_ENTRY)
            entries["shapes"] = np.searchsorted(all_shapes, share.shapes)[entries["shapes"]]
            entries_by_host.append(entries)
        entries = np.concatenate(entries_by_host)
        order = entries["number"].argsort()
        entries = entries[order]
        most_targets = np.array([count for share in shares for count in share.most_targets], np.int64)[order]
        files = sorted((number, name) for share in shares for number, name in share.files)
        class_bits = {number: bits for share in shares for number, bits in share.class_bits}
        switches = {switch for share in shares for switch in share.thinking_switches}
        return cls(
            digest=rows.digest,
            entries=entries,
            shapes=[json.loads(shapes) for shapes in all_shapes],
            files=files,
            stamps=_stamps(rows, files),
            findings=findings,
            classes=[class_bits.get(number, 0) for number in entries["number"].tolist()] if class_bits else [],
            most_targets=most_targets,
            thinks=switches.pop() if len(switches) == 1 else None,
        )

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
                digest, shapes, files, stored_findings = json.loads(arrays["rest"].tobytes())
                findings = Findings()
                findings.add(**stored_findings)
                classes = json.loads(arrays["classes"].tobytes()) if "classes" in arrays else []
                most_targets = arrays.get("most_targets")
                return cls(digest, arrays["entries"], shapes, files, arrays["stamps"], findings, classes, most_targets)
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError):
            return None

    def change_in(self, rows: Rows) -> str | None:
        """Says what is no longer as it was when the rows were checked, without decoding anything."""
        if rows.digest != self.digest:
            return f"the rows of {rows.name}, or their --columns, have changed"
        changed_files = [self.files[index] for index in np.flatnonzero(_stamps(rows, self.files) != self.stamps)]
        changed = dict.fromkeys(name for _, name in changed_files)
        return f"media of {rows.name} have changed or gone: {first_few(changed)}" if changed else None


def _stamps(rows: Rows, files: Sequence[tuple[int, str]]) -> np.ndarray:
    return media_files.stamps([media_files.location(rows.folder(number), name) for number, name in files])


def held_out_rows(source: str, rows: int, share: float, rng: np.random.Generator) -> np.ndarray:
    """Tells for each of that many rows whether it is held out."""
    count = max(round(share * rows), 1)
    if count >= rows:
        raise InputError(
            f"{source} has too few rows ({rows}) for --validation-split {share:g}. Give more rows, a "
            "smaller share, or --validation-data."
        )
    return rng.permutation(rows) < count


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
        self.mix: Sequence[float] = ()
        """The share of the rows that each of `rows.origins` gives. With none, every row comes once in an epoch."""
        self.is_window = False
        """Whether these are some rows of a stream, which may hold longer ones. A mixture's are in their order."""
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
        return list(dict.fromkeys(kind for shape_id in ids[firsts.argsort()] for kind in self.index.shapes[shape_id]))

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

    @property
    def origin_ids(self) -> np.ndarray:
        """Each row's position in `rows.origins`."""
        ends = np.cumsum([origin.rows for origin in self.rows.origins])
        return np.searchsorted(ends, self._entries["number"], side="right")

    def absent_classes(self, count: int) -> list[int]:
        """Lists the classes that none of these rows has. An index from before they were noted knows of none."""
        if not self.index.classes:
            return []
        bits = functools.reduce(operator.or_, (self.index.classes[place] for place in self._places_in_index), 0)
        return [number for number in range(count) if not bits & (1 << number)]

    def keys(self, numbers: np.ndarray, starts: np.ndarray | int = 0) -> np.ndarray:
        """Names pieces by their rows' places in the source and their first tokens, whatever has been held out."""
        return (self._entries["number"][numbers] << 32) + starts

    def as_rows(self) -> Rows:
        return SelectedRows(self.rows, self._entries["number"].tolist())

    def row(self, number: int) -> Row:
        return self.rows[int(self._entries["number"][number])]

    def examples(self, numbers: Collection[int]) -> dict[int, Any]:
        """Makes these rows' examples in the worker threads."""
        distinct = dict.fromkeys(numbers)
        return dict(zip(distinct, self.in_workers(self.example, distinct), strict=True))

    def in_workers(self, function: Callable[[int], Any], numbers: Iterable[int]) -> list[Any]:
        return list(self._pool.map(function, numbers))

    def split(self, share: float, seed: int, *, by_origin: bool = False) -> tuple[Self, Self]:
        """Returns the rows to train on, and a random share of them, or of each origin's, that is held out."""
        rng = np.random.default_rng(seed)
        if by_origin:
            origin_ids = self.origin_ids
            names = [self.rows.origins[origin].name for origin in np.unique(origin_ids)]
            _, counts = np.unique(origin_ids, return_counts=True)
            parts = zip(names, counts.tolist(), strict=True)
            held_out = np.concatenate([held_out_rows(name, count, share, rng) for name, count in parts])
        else:
            held_out = held_out_rows(self.source, len(self), share, rng)
        part = functools.partial(type(self), self.rows, self._make_example, self.index)
        return part(self._entries[~held_out]), part(self._entries[held_out])

    def close(self) -> None:
        """Ends the workers, and forgets the examples that were made last."""
        self._pool.shutdown(wait=False)
        self.example = self._example

    def _example(self, number: int) -> Example:
        row = self.row(number)
        example = self._make_example(row)
        if example.length != self.lengths[number]:
            raise InputError(f"{row.place}: it has changed since it was checked. Restore it and its media.")
        return example
