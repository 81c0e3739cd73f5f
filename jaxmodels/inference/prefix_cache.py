"""Keeps the KV caches of earlier prompts, so that a prompt which starts as one of them did is not computed again.

A cache of full attention serves any part of its tokens. A ring buffer that has wrapped and a recurrent state serve only
all of theirs, so copies of those are made where later prompts are likely to part from this one.
"""

import itertools
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from jaxmodels.inference.compilation import FlatModule
from jaxmodels.inference.options import CPU_PREFIX_CACHE_GB, PREFIX_CACHE_DIVISOR
from jaxmodels.inference.session import SMALL_CHUNK, DecodeSession, Snapshot, rewind_limit
from jaxmodels.inputs.prompt import Prompt
from jaxmodels.models.common.language_model import LanguageModel
from jaxmodels.parallel.sharding import Devices, bytes_per_device

# Fewer tokens than this are computed in about the time that their copy takes.
SHORTEST_PREFIX = SMALL_CHUNK
SERVED_PREFIXES = 512
"""A chat's turn may make three, and this many are still quick to search."""
MANY_PREFIXES = 64
FEW_PREFIXES = 8
"""For a cache that stays while the model is idle, and the user may want the memory for something else."""


@dataclass(frozen=True, eq=False)
class _Prefix:
    snapshot: Snapshot
    identities: list[np.ndarray]
    """What each row holds, as `Prompt.identity` gives it."""
    size: int


class _Match(NamedTuple):
    length: int
    prefix: _Prefix | None


class PrefixCache:
    """Holds sessions with one row for each shard, and drops the least recently used. A row serves only its shard."""

    def __init__(
        self,
        module: LanguageModel,
        devices: Devices,
        gigabytes: float | None = None,
        most: int = MANY_PREFIXES,
        *,
        keeps_newest: bool = False,
    ) -> None:
        """The budget is for each device. If it `keeps_newest`, the last session stays even if it alone is larger."""
        flat = FlatModule.of(module)
        self._rebuild = flat.rebuild
        # Any other kind of array could change in place, and so never counts as the same.
        self._weights = [weakref.ref(array) if isinstance(array, jax.Array) else None for array in flat.arrays]
        self._rewind_limit = rewind_limit(module)
        self._bidirectional_ids = module.bidirectional_ids
        self._budget = _default_budget(flat, devices) if gigabytes is None else gigabytes * 1e9
        self._most = most
        self._keeps_newest = keeps_newest and gigabytes != 0
        self._prefixes: tuple[_Prefix, ...] = ()

    @property
    def size(self) -> int:
        """The bytes that it holds on each device."""
        return sum(prefix.size for prefix in self._prefixes)

    def is_for(self, module: LanguageModel) -> bool:
        """Tells whether the module still has the very weights that the prefixes were computed with."""
        flat = FlatModule.of(module)
        pairs = zip(self._weights, flat.arrays, strict=True)
        return flat.rebuild is self._rebuild and all(weight and weight() is array for weight, array in pairs)

    def clear(self) -> None:
        self._prefixes = ()

    @property
    def is_on(self) -> bool:
        return self._budget > 0

    def held_length(self, prompt: Prompt, shard: int) -> int:
        """Returns how many of the prompt's tokens need not be computed on this shard. The last one always is."""
        return self._best_match(prompt, len(prompt.token_ids) - 1, shard).length

    def restore(self, session: DecodeSession, prompts: Sequence[Prompt], stops: Sequence[int]) -> None:
        """Starts each row of an empty session with as much of its prompt as is held, up to its stop."""
        for shard, (prompt, stop) in enumerate(zip(prompts, stops, strict=True)):
            length, prefix = self._best_match(prompt, stop, shard)
            if prefix:
                session.copy_rows(prefix.snapshot, {shard: shard}, length)
                self._prefixes = (*(other for other in self._prefixes if other is not prefix), prefix)
        self._trim(keeps_newest=False)

    def prefill_chunks(
        self, session: DecodeSession, prompts: Sequence[Prompt], stops: Sequence[int], places: Sequence[Sequence[int]]
    ) -> Iterator[None]:
        """Prefills as the session does, and keeps a copy of it as the rows reach each of their `places`."""
        if bytes_per_device(session.snapshot().cache) <= self._budget:
            for next_places in itertools.zip_longest(*places):
                next_stops = [place or stop for place, stop in zip(next_places, stops, strict=True)]
                yield from session.prefill_chunks(prompts, next_stops)
                self.keep(session.fork(), prompts)
        yield from session.prefill_chunks(prompts, stops)

    def keep(self, session: DecodeSession, prompts: Sequence[Prompt]) -> None:
        """Takes over a session that will not run again. Each row holds some of its prompt, or all and a reply."""
        snapshot = session.snapshot()
        identities = [_identity(prompt, tokens) for prompt, tokens in zip(prompts, snapshot.history, strict=True)]
        new = _Prefix(snapshot, identities, bytes_per_device(snapshot.cache))
        is_wanted = max(map(len, identities)) >= SHORTEST_PREFIX and (new.size <= self._budget or self._keeps_newest)
        if is_wanted and not any(self._covers(old, new) for old in self._prefixes):
            self._prefixes = (*(old for old in self._prefixes if not self._covers(new, old)), new)
            self._trim(self._keeps_newest)

    def places_to_keep(
        self, prompt: Prompt, unread: range, longest: int, others: Iterable[Prompt], message_ends: Collection[int] = ()
    ) -> list[int]:
        """Returns after how many tokens to copy a row while it is prefilled, if it may then grow to `longest`.

        Those are where the prompt parts from the earlier ones and from the `others` that are about to come, and
        after the `message_ends` of its first message and its last two.
        """
        if longest <= self._rewind_limit:
            return []
        start = unread.start
        stop = unread.stop
        ends = [position + 1 for position, token in enumerate(prompt.token_ids[:stop]) if token in message_ends]
        earlier = [identity for prefix in self._prefixes for identity in prefix.identities]
        known = [*earlier, *(other.identity[:-1] for other in others)]
        partings = [self.shared_length(prompt, stop, identity) for identity in known]
        partings = [length for length in partings if length >= start + SHORTEST_PREFIX]
        # The first parting serves the most prompts, and the last saves the most.
        candidates = {*ends[:1], *ends[-2:], min(partings, default=0), max(partings, default=0)}
        places: list[int] = []
        for place in sorted(candidates):
            if place >= max(places, default=start) + SHORTEST_PREFIX:
                places.append(place)
        return [stop] if places and stop <= self._rewind_limit else places

    def _best_match(self, prompt: Prompt, stop: int, shard: int) -> _Match:
        best = _Match(0, None)
        for prefix in self._prefixes:
            held = prefix.identities[shard]
            length = self.shared_length(prompt, stop, held)
            if self._can_serve(held, length) and length >= max(best.length, SHORTEST_PREFIX):
                best = _Match(length, prefix)
        return best

    def shared_length(self, prompt: Prompt, stop: int, identity: np.ndarray) -> int:
        """Returns how many of the prompt's tokens before `stop` have the same keys and values in another sequence."""
        length = _common_length(prompt.identity[:stop], identity)
        # A token of a bidirectional span depends on the rest of the span.
        while length and prompt.token_ids[length - 1] in self._bidirectional_ids:
            length -= 1
        return length

    def _can_serve(self, held: np.ndarray, length: int) -> bool:
        return length == len(held) or len(held) <= self._rewind_limit

    def _covers(self, prefix: _Prefix, other: _Prefix) -> bool:
        """Tells whether a prefix serves every prompt that the other does."""
        return all(
            _common_length(held, others) == len(others) and self._can_serve(held, len(others))
            for held, others in zip(prefix.identities, other.identities, strict=True)
        )

    def _trim(self, keeps_newest: bool) -> None:
        fewest = 1 if keeps_newest else 0
        while len(self._prefixes) > fewest and (self.size > self._budget or len(self._prefixes) > self._most):
            self._prefixes = self._prefixes[1:]


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    """Returns for how many positions two identities agree."""
    length = min(len(first), len(second))
    return int(np.flatnonzero(first[:length] != second[:length]).min(initial=length))


def _identity(prompt: Prompt, history: Sequence[int]) -> np.ndarray:
    """A row without a prompt holds nothing of use."""
    reply = history[len(prompt.token_ids) :] if prompt.token_ids else ()
    return np.concatenate([prompt.identity[: len(history)], np.array(reply, np.int64)])


def _default_budget(module: FlatModule, devices: Devices) -> float:
    # Several hosts must keep the same prefixes, so this does not ask how much memory is in use.
    if devices.memory is None:
        return CPU_PREFIX_CACHE_GB * 1e9
    return (devices.memory - bytes_per_device(module.arrays)) / PREFIX_CACHE_DIVISOR
