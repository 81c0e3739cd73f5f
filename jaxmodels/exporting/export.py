"""Runs an export from end to end. Once the weights are written, nothing that follows can lose them."""

import contextlib
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.opening import open_checkpoint
from jaxmodels.checkpoint.write.export import Exported, export_as
from jaxmodels.checkpoint.write.gguf import TEXT_FILE, TOWERS_FILE, is_one_file
from jaxmodels.checkpoint.write.gguf_adapter import ADAPTER_FILE
from jaxmodels.checkpoint.write.save import require_new_folder
from jaxmodels.data.sources.opening import Data
from jaxmodels.data.sources.options import DataOptions
from jaxmodels.errors import InputError, first_line
from jaxmodels.exporting import FORMATS
from jaxmodels.exporting.card import CARD_FILE, model_card
from jaxmodels.exporting.gap import Gap, measure_gap
from jaxmodels.exporting.ollama import modelfile
from jaxmodels.exporting.samples import Sample
from jaxmodels.exporting.weighing import weigh_inputs
from jaxmodels.files import atomic_write
from jaxmodels.layers.specs import Quant
from jaxmodels.progress import log, without_notices

MODELFILE = "Modelfile"
_BASE_FILE = "base.gguf"


class Result(NamedTuple):
    weights: Exported
    gap: Gap | None
    card: Path | None
    modelfile: Path | None


def export(
    opener: Callable[[], Checkpoint],
    to: str,
    out: Path,
    *,
    dtype: np.dtype | None,
    gguf_type: str | None,
    quant: Quant | None,
    data: Data,
    options: DataOptions,
    gap_tokens: int,
) -> Result:
    """Opens the model only once the data has proved good, since that may download it."""
    if to not in FORMATS:
        raise InputError(
            f'`to` is {to!r}. Give "safetensors" or "gguf" for the merged model, or "peft" or "gguf-lora" for its '
            "adapters."
        )
    if type(gap_tokens) is not int or gap_tokens < 0:
        raise InputError(f"gap_tokens is {gap_tokens!r}. Give a number of tokens, or 0 to measure nothing.")
    require_new_folder(out)
    if data is None:
        options.refuse_without_data()
    samples = _Samples(None if data is None else Sample.given(data, options))
    exported = export_as(opener, to, out, dtype, gguf_type, quant, samples.weigh if samples.given else None)

    files = _Files(out, to)
    has_decoder = exported.model.family.generates and "decoder" in exported.model.parts
    has_text = has_decoder and exported.model.tokenizer_file is not None
    if has_text and to.startswith("gguf"):
        with _at_worst_a_warning("There is no Modelfile for Ollama."):
            files.add(MODELFILE, modelfile(exported.model, *files.gguf_names))

    def write_card(gap: Gap | None) -> None:
        with _at_worst_a_warning("There is no model card."):
            card = model_card(exported, to, files.commands(), gap, is_weighed=samples.is_weighed)
            files.add(CARD_FILE, str(card))

    write_card(None)  # Measuring takes long enough to be interrupted.
    gap = None
    if exported.is_lossy and has_text and gap_tokens:
        log.info("The export is written. Measuring its gap, which --gap-tokens 0 skips.")
        # How the weights are held while they are measured says nothing of the export.
        with _at_worst_a_warning("The export is whole, but its gap was not measured."), without_notices("load", "gguf"):
            sample = samples.for_gap(exported.model)
            gap = measure_gap(exported.model, open_checkpoint(out), sample, gap_tokens, exported.gguf_type)
            write_card(gap)
    elif samples.given and exported.model.ship:
        log.warning("--data has no effect here, since the run has chosen its own levels, and no gap is measured.")
    elif samples.given and not samples.is_weighed:
        log.warning("--data has no effect here. It chooses the levels of q4_0 and q4_1, and measures a lossy export.")
    return Result(exported, gap, files.written.get(CARD_FILE), files.written.get(MODELFILE))


class _Samples:
    """Shares out the rows, so that the gap is never measured on those that have chosen the levels."""

    def __init__(self, given: Sample | None) -> None:
        self.given = given
        self.is_weighed = False
        self._unseen: Sample | None = None

    def weigh(self, model: Checkpoint) -> dict[str, np.ndarray]:
        assert self.given
        model.parts_for("generate")
        self.is_weighed = True
        self._unseen = Sample.validation(model)
        if self._unseen:
            return weigh_inputs(model, self.given)
        seen, self._unseen = self.given.split()
        return weigh_inputs(model, seen)

    def for_gap(self, model: Checkpoint) -> Sample:
        chosen = self._unseen if self.is_weighed else self.given or Sample.validation(model)
        return chosen or Sample.bundled()


class _Files:
    """The files that go with the weights: in their folder, or beside a lone GGUF file and named after it."""

    def __init__(self, out: Path, to: str) -> None:
        self._out = out
        self._to = to
        self._is_beside = to.startswith("gguf") and is_one_file(out)
        self._is_taken: set[Path] = set()
        self.written: dict[str, Path] = {}

    @property
    def gguf_names(self) -> tuple[str, str | None]:
        """The names of the model's file and of any adapter's."""
        if self._to == "gguf-lora":
            return _BASE_FILE, self._out.name if self._is_beside else ADAPTER_FILE
        return self._out.name if self._is_beside else TEXT_FILE, None

    def add(self, name: str, text: str) -> None:
        file = self._out.with_suffix(f".{name}") if self._is_beside else self._out / name
        if name not in self.written and file.exists():
            if file not in self._is_taken:
                log.warning("%s is left as it is, and may describe an earlier export. Delete it for a new one.", file)
            self._is_taken.add(file)
            return
        with atomic_write(file) as scratch:
            scratch.write_text(text, "utf-8")
        self.written[name] = file

    def commands(self) -> list[str]:
        """Returns those that run a GGUF export, in the folder of its files."""
        if not self._to.startswith("gguf"):
            return []
        model, adapter = self.gguf_names
        command = ["llama-cli", "-m", model]
        if adapter:
            command += ["--lora", adapter]
        if (self._out / TOWERS_FILE).is_file():
            command += ["--mmproj", TOWERS_FILE]
        lines = [shlex.join(command)]
        if MODELFILE in self.written:
            lines.append(shlex.join(["ollama", "create", "my-model", "-f", self.written[MODELFILE].name]))
            lines.append("ollama run my-model")
        return lines


@contextlib.contextmanager
def _at_worst_a_warning(outcome: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # JAX reports a full device by several types, and a caller must still get its export.
        log.warning("%s %s", outcome, first_line(error) or type(error).__name__)
