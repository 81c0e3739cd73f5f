"""Reading prompts apart from the batch, a chunk at a time, from as far as the prefix cache holds them."""

from collections.abc import Collection, Iterator, Sequence

from jaxmodels.inference.generation import Generation
from jaxmodels.inference.prefix_cache import SHORTEST_PREFIX, PrefixCache
from jaxmodels.inference.running import RESERVED_ALONE, RESERVED_IN_A_BATCH, Group, lengths_with_room
from jaxmodels.inference.session import DecodeSession
from jaxmodels.inputs.prompt import NO_PROMPT, Prompt


class Prefill:
    """Fills a session that has one row for each shard with all but the last token of that shard's prompt."""

    def __init__(
        self,
        session: DecodeSession,
        group: Group,
        prefixes: PrefixCache,
        others: Sequence[Generation],
        stop_ids: Collection[int],
    ) -> None:
        """`others` are the generations that run or wait beside the group."""
        self.session = session
        self.group = group
        self.generations = [generation for generations in group.values() for generation in generations]
        self.prompts = [group[shard][0].prompt if shard in group else NO_PROMPT for shard in range(session.batch)]
        self._stops = [max(len(prompt.token_ids) - 1, 0) for prompt in self.prompts]
        self._prefixes = prefixes
        self._others = others
        self._stop_ids = stop_ids
        self._chunks = self._read()

    @property
    def tokens_left(self) -> int:
        return max(stop - len(tokens) for stop, tokens in zip(self._stops, self.session.history, strict=True))

    @property
    def is_worth_keeping(self) -> bool:
        """Tells whether it holds much more than the prefix that it began with."""
        new_tokens = (self._stops[shard] - generations[0].cached_tokens for shard, generations in self.group.items())
        return max(new_tokens) >= SHORTEST_PREFIX

    def advance(self) -> None:
        """Reads one chunk."""
        next(self._chunks, None)
        if not self.tokens_left:
            for _ in self._chunks:  # What follows the last chunk, such as a copy for the prefix cache.
                pass

    def _read(self) -> Iterator[None]:
        is_alone = len(self.generations) == 1 and not self._others
        room = RESERVED_ALONE if is_alone else RESERVED_IN_A_BATCH
        self.session.reserve(max(lengths_with_room(self.generations, room)))
        if any(generation.ranks_prompt for generation in self.generations):
            yield from self._rank()
            return
        self._prefixes.restore(self.session, self.prompts, self._stops)
        for shard, generations in self.group.items():
            for generation in generations:
                generation.cached_tokens = len(self.session.history[shard])
        places = [self._places_to_keep(shard) for shard in range(self.session.batch)]
        yield from self._prefixes.prefill_chunks(self.session, self.prompts, self._stops, places)

    def _rank(self) -> Iterator[None]:
        """Every token's score is wanted, so no prefix is reused."""
        for rows in self.session.rank_chunks(self.prompts, self._stops):
            for shard, generations in self.group.items():
                for generation in generations:
                    generation.ranked_prompt += rows[shard]
            yield

    def _places_to_keep(self, shard: int) -> list[int]:
        if shard not in self.group:
            return []
        generation = self.group[shard][0]
        return self._prefixes.places_to_keep(
            generation.prompt,
            unread=range(len(self.session.history[shard]), self._stops[shard]),
            longest=generation.length + generation.tokens_left,
            others=[other.prompt for other in self._others],
            # A template ends each message with a token that also ends a reply.
            message_ends=self._stop_ids if generation.in_conversation else (),
        )


def prefill_together(
    session: DecodeSession, prompts: Sequence[Prompt], stops: Sequence[int], prefixes: PrefixCache
) -> None:
    """Prefills an empty session's rows. What they all start with is computed once, or comes from the prefix cache."""
    first = prompts[0]
    shared = min(prefixes.shared_length(first, min(stops), prompt.identity) for prompt in prompts)
    if shared >= SHORTEST_PREFIX:
        lone = DecodeSession(session.module, 1, session.devices)
        lone_prompts = [first] * lone.batch
        lone_stops = [shared] * lone.batch
        lone.reserve(shared)
        prefixes.restore(lone, lone_prompts, lone_stops)
        places = [prefixes.places_to_keep(first, range(len(tokens), shared), shared, ()) for tokens in lone.history]
        for _ in prefixes.prefill_chunks(lone, lone_prompts, lone_stops, places):
            pass
        session.copy_rows(lone.snapshot(), {row: session.shard_of(row) for row in range(len(prompts))})
        prefixes.keep(lone, lone_prompts)
    session.prefill(prompts, stops)
