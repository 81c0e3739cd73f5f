"""Replies as the model wrote them, which is how the user's own functions get them."""

from collections.abc import Sequence

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.inference.generation import Reply
from jaxmodels.inference.replies.detokenizer import Detokenizer
from jaxmodels.inference.replies.syntax import syntax_of


def as_written(replies: Sequence[Reply], checkpoint: Checkpoint) -> list[str]:
    """Returns each reply's whole text, with its reasoning, its calls and their markers."""
    tokenizer = checkpoint.tokenizer
    stop_ids = checkpoint.stop_ids
    markers = syntax_of(tokenizer, has_tools=True).markers
    texts = []
    for reply in replies:
        detokenizer = Detokenizer(tokenizer, markers)
        pieces = [detokenizer.add(token) for token in reply.token_ids if token not in stop_ids]
        texts.append("".join(pieces) + detokenizer.flush())
    return texts
