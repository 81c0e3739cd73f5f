"""From a data file to batches, for a language model or for one that takes pictures alone."""

from collections.abc import Mapping

from jaxmodels.errors import InputError
from jaxmodels.inputs.media import TOWER_OF
from jaxmodels.inputs.prompt import PromptBuilder
from jaxmodels.models.language_model import Batch
from jaxmodels.models.picture_batch import PictureBatch
from jaxmodels.progress import log
from jaxmodels.training.batches import Sequences, empty_batch
from jaxmodels.training.corpus import Corpus, media_shapes
from jaxmodels.training.examples import ExampleMaker
from jaxmodels.training.pictures import PictureMaker, Pictures
from jaxmodels.training.recipe import Recipe
from jaxmodels.weights.checkpoint import Checkpoint

Feed = Sequences | Pictures

_DEFAULT_LENGTH = 2048


def open_corpus(checkpoint: Checkpoint, source: str) -> Corpus:
    if not checkpoint.family.generates:
        return Corpus(source, PictureMaker(checkpoint))
    builder = PromptBuilder(checkpoint.tokenizer, checkpoint.processor(checkpoint.parts))
    vocabulary = checkpoint.whole_config.decoder.vocabulary
    return Corpus(source, ExampleMaker(builder, checkpoint.stop_ids, vocabulary, checkpoint.require))


def make_feed(checkpoint: Checkpoint, recipe: Recipe, corpus: Corpus, seed: int) -> Feed:
    if not checkpoint.family.generates:
        return Pictures(corpus, PictureMaker(checkpoint), seed)
    needed = max(int(corpus.lengths.max()) - 1, 1)
    multiple = 128 if needed > 128 else 16
    return Sequences(corpus, _length(checkpoint, recipe, needed + -needed % multiple), recipe.pack, seed)


def check_parts_have_data(recipe: Recipe, feed: Feed) -> None:
    idle = [part for part in recipe.train if part in feed.idle_parts]
    source, names = feed.corpus.source, " or ".join(idle)
    if len(idle) == len(recipe.train):
        raise InputError(f"{source} has no input for the {names} tower. Add some, or train the decoder.")
    if idle:
        log.warning("%s has no input for the %s tower, which will learn nothing.", source, names)


def largest_row(checkpoint: Checkpoint, recipe: Recipe, media: Mapping[str, int]) -> tuple[Batch | PictureBatch, str]:
    """A blank example with this many of each kind of medium, at their largest, and words for it."""
    if not checkpoint.family.generates:
        return PictureMaker(checkpoint).blank(1, captions="text" in checkpoint.uses), "one picture"
    processor, length = checkpoint.processor(checkpoint.parts), _length(checkpoint, recipe, _DEFAULT_LENGTH)
    kinds = [kind for kind, count in media.items() if TOWER_OF[kind] in checkpoint.parts for _ in range(count)]
    row = empty_batch(1, length, media_shapes([processor.largest(kind) for kind in kinds]))
    return row, f"{length} tokens, with {', '.join(kinds) or 'no media'}"


def _length(checkpoint: Checkpoint, recipe: Recipe, needed: int) -> int:
    context = checkpoint.whole_config.decoder.context
    if recipe.sequence_length and recipe.sequence_length > context:
        raise InputError(f"--sequence-length is {recipe.sequence_length}. Give at most the model's context, {context}.")
    return recipe.sequence_length or min(needed, _DEFAULT_LENGTH, context)
