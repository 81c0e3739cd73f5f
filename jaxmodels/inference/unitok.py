"""UniTok's codes, and its zero-shot classification by labels."""

import math
from collections.abc import Sequence

import numpy as np

from jaxmodels.errors import InputError, first_few
from jaxmodels.inference.runner import Runner, codes_as_media


def checked_codes(runner: Runner, codes: np.ndarray) -> np.ndarray:
    """Returns a user's codes [codebooks, tokens] as int32, or refuses them if they cannot be this model's."""
    runner.require("decode")
    codes = np.asarray(codes)
    quantizer = runner.module.config.quantizer
    if codes.ndim != 2 or len(codes) != quantizer.codebooks or not _fills_a_square(codes.shape[1]):
        raise InputError(
            f"The codes have shape {list(codes.shape)}. Give [{quantizer.codebooks}, tokens] as `encode` does, "
            "where the tokens fill a square, as 256 do."
        )
    if codes.dtype.kind not in "iu":
        raise InputError(f"The codes are {codes.dtype}. Give integers, as `encode` does.")
    if codes.min() < 0 or codes.max() >= quantizer.codebook_size:
        raise InputError(
            f"The codes run from {codes.min()} to {codes.max()}, and this model's from 0 to "
            f"{quantizer.codebook_size - 1}. Give its own codes, with no offset between codebooks."
        )
    return codes.astype(np.int32)


def _fills_a_square(tokens: int) -> bool:
    return tokens > 0 and math.isqrt(tokens) ** 2 == tokens


def embed_codes(runner: Runner, codes: Sequence[np.ndarray], batch_size: int = 0) -> list[np.ndarray]:
    """Returns each picture's embedding from its codes, without running the vision tower again."""
    return runner.run_method("embed_codes", codes_as_media(codes), batch_size)


class ZeroShotClassifier:
    """Matches a picture's embedding with those of the labels, each of which is put into the template."""

    def __init__(self, runner: Runner, labels: Sequence[str], template: str) -> None:
        runner.require("classify")
        _check_labels(runner, labels, template)
        self._runner = runner
        self._labels = labels
        texts = [runner.prepare_media("text", template.replace("{}", label)) for label in labels]
        self._label_embeddings = np.stack(runner.embed(texts))

    def probabilities(self, embedding: np.ndarray) -> dict[str, float]:
        """Returns each label's probability, the likeliest first."""
        similarities = (self._label_embeddings @ embedding).astype(np.float64)
        logits = math.exp(self._runner.module.logit_scale[...]) * similarities
        weights = np.exp(logits - logits.max())
        likeliest_first = np.argsort(-logits, kind="stable")
        return {self._labels[index]: float(weights[index] / weights.sum()) for index in likeliest_first}


def _check_labels(runner: Runner, labels: Sequence[str], template: str) -> None:
    if isinstance(labels, str) or not 2 <= len(set(labels)) == len(labels) or not all(map(str.strip, labels)):
        raise InputError("Give two or more different labels, none of them empty.")
    if "{}" not in template:
        raise InputError(f"The template '{template}' has no place for the label. Put {{}} in it.")
    tokenizer = runner.tokenizer
    if unknown := [label for label in labels if tokenizer.knows_none_of(label.lower())]:
        raise InputError(
            f"The model has no word for {first_few(unknown)}, so its probability would mean nothing. Give labels "
            f"from the words in {tokenizer.file}."
        )
