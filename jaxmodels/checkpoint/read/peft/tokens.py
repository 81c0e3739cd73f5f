"""PEFT's `trainable_token_indices`: rows that take the place of some of an embedding matrix's or a head's own."""

import numpy as np

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.peft.config import MERGE_IN_PEFT
from jaxmodels.checkpoint.read.peft.contents import EMBEDDING, TOKEN_ROWS_SUFFIX, Adapter, TrainedTokens
from jaxmodels.checkpoint.read.variables import FLOAT32
from jaxmodels.checkpoint.read.vocabulary import text_token_count, with_room_for_tokens
from jaxmodels.errors import InputError
from jaxmodels.formats.tensor import LazyTensor
from jaxmodels.layers.specs import token_row_names


def with_room_for_trained_tokens(base: Checkpoint, adapter: Adapter) -> Checkpoint:
    """Grows the vocabulary to the adapter's last token, as PEFT's auto classes grow it to the tokenizer's."""
    modules = [name.removesuffix(TOKEN_ROWS_SUFFIX) for name in adapter.tensors if name.endswith(TOKEN_ROWS_SUFFIX)]
    if not modules or not base.family.generates:
        return base
    vocab_size = base.decoder_config.vocab_size
    ids = {token_id for module in modules for token_id in adapter.config.trained_tokens(module)}
    new_ids = [token_id for token_id in ids if token_id >= vocab_size]
    # Any other id is left for `token_variables` to refuse.
    can_grow = text_token_count(base) == vocab_size and max(new_ids, default=0) < vocab_size + len(new_ids)
    return with_room_for_tokens(base, len(new_ids) if can_grow else 0)


def without_tied_copy(tokens: list[TrainedTokens]) -> list[TrainedTokens]:
    """PEFT may also save a tied head's rows. It reads them only if the head has other ids than the embedding matrix."""
    shared_ids = [(), *(trained.ids for trained in tokens if trained.link.variable == EMBEDDING)]
    return [trained for trained in tokens if not (trained.link.unused and trained.ids in shared_ids)]


def token_variables(adapter: Adapter, tokens: TrainedTokens, is_untied: bool) -> dict[str, LazyTensor]:
    link = tokens.link
    if link.unused or is_untied:
        raise InputError(
            f"{adapter.origin} has `trainable_token_indices`, and changes the two ends of a tied embedding matrix "
            f"apart, which is not read. {MERGE_IN_PEFT}"
        )
    row_count = link.shape[0]
    has_valid_ids = len(set(tokens.ids)) == len(tokens.ids) and all(0 <= token < row_count for token in tokens.ids)
    if not has_valid_ids or tokens.rows.shape != (len(tokens.ids), *link.stored_shape[1:]):
        raise InputError(
            f"{adapter.origin} has rows of shape {list(tokens.rows.shape)} for {link.name}, which do not fit its "
            f"`trainable_token_indices` and the model's {row_count} tokens. Check that this is the adapter's base."
        )
    ids = np.array(tokens.ids, FLOAT32)
    rows_name, ids_name = token_row_names(link.variable)
    return {
        rows_name: tokens.rows.reshaped((len(ids), *link.shape[1:])),
        ids_name: LazyTensor(ids.shape, FLOAT32, tokens.rows.file, lambda start, stop: ids[start:stop]),
    }
