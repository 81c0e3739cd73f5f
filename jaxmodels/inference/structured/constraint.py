"""Follows one reply through its grammar."""

import llguidance
import numpy as np

from jaxmodels.inference.structured.schemas import reason_in, unenforceable
from jaxmodels.inference.structured.vocabulary import Vocabulary

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class Constraint:
    forbidden: np.ndarray
    """A bit for each token that may not come next, packed with the lowest bit first."""

    def __init__(self, vocabulary: Vocabulary, grammar: str) -> None:
        self._byte_count = -(-len(vocabulary.tokens) // 8)
        self._matcher = llguidance.LLMatcher(vocabulary.for_llguidance, grammar, log_level=0, limits=_LIMITS)
        self._find_forbidden()

    def advance(self, token: int) -> None:
        """Raises `InputError` if the reply cannot go on, such as where the vocabulary cannot spell what must come."""
        self._matcher.consume_token(token)
        self._find_forbidden()

    def _find_forbidden(self) -> None:
        allowed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        # A matcher that has failed allows the stop tokens, with which half an answer would pass for a whole one.
        if self._matcher.is_error():
            raise unenforceable("The schema", reason_in(self._matcher.get_error()))
        if self._matcher.is_stopped() and not self._matcher.is_accepting():
            raise unenforceable("The schema", "none of the model's tokens can go on with the reply")
        self.forbidden = ~allowed[: self._byte_count]
