"""The rows on which an export weighs its inputs and measures its gap."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.data.checking import Findings, check_rows, read_checked
from jaxmodels.data.rows.row import Row
from jaxmodels.data.rows.turns import Turn
from jaxmodels.data.sources.opening import Data, Rows, open_rows
from jaxmodels.data.sources.options import DataOptions
from jaxmodels.errors import InputError
from jaxmodels.evaluation.suite import BUNDLED
from jaxmodels.inference.runner import Runner
from jaxmodels.inputs.media import TOWER_OF
from jaxmodels.inputs.prompt import Prompt, content_parts
from jaxmodels.progress import log
from jaxmodels.quantization.examples import CalibrationRow, prompt_of, read_example, windows_of
from jaxmodels.training.recorded_validation import validation_rows

_MOST_ROWS = 1024
# A text file is read in rows of this many characters, about a window's worth, so that some can be held out.
_TEXT_BLOCK = 4096
_HELD_OUT_EVERY = 4


@dataclass(frozen=True)
class Sample:
    name: str
    """What the rows are, in words that name no file, since they go into the model card."""
    examples: Sequence[CalibrationRow]
    skips_bad_rows: bool = False

    @classmethod
    def given(cls, data: Data, options: DataOptions) -> Self:
        rows = open_rows(data, replace(options, text_block=_TEXT_BLOCK))
        examples = [(row, turns) for row, turns in read_checked(rows, read_example, _MOST_ROWS) if turns]
        if not examples:
            raise InputError(f"{rows.name} has no text. Give rows such as those that the model will get.")
        return cls("the given data", examples, options.skip_bad_rows)

    @classmethod
    def bundled(cls) -> Self:
        return cls("the bundled text", _good_examples(open_rows(BUNDLED / "text.txt")))

    @classmethod
    def validation(cls, checkpoint: Checkpoint) -> Self | None:
        """Returns the rows that the run was validated on, if it was, and they are still there."""
        try:
            sources = validation_rows(checkpoint)
        except InputError as error:
            log.warning("The run's validation rows cannot be read again, so the gap is on others. %s", error)
            return None
        # The sources take turns, so that the first tokens hold some of each.
        numbered = [pair for rows in sources for pair in enumerate(_good_examples(rows))]
        examples = [example for _, example in sorted(numbered, key=lambda pair: pair[0])]
        return cls("the run's validation rows", examples, skips_bad_rows=True) if examples else None

    def split(self) -> tuple[Self, Self | None]:
        """Returns most of the rows, and the others, if there are two or more."""
        numbered = list(enumerate(self.examples))
        kept = [example for number, example in numbered if number % _HELD_OUT_EVERY != 1]
        held_out = [example for number, example in numbered if number % _HELD_OUT_EVERY == 1]
        others = replace(self, name="held-out rows of the given data", examples=held_out)
        return replace(self, examples=kept), others if held_out else None

    def parts_of(self, checkpoint: Checkpoint) -> list[str]:
        """Returns the decoder, and those of the model's towers that the rows have media for."""
        kinds = {part["type"] for _, turns in self.examples for turn in turns for part in content_parts(turn)}
        wanted = {"decoder"} | {TOWER_OF[kind] for kind in kinds if kind in TOWER_OF}
        return [part for part in checkpoint.parts if part in wanted]

    def prompts(self, runner: Runner, tokens: int) -> list[Prompt]:
        """Returns the first windows, as many as it takes to hold that many tokens."""
        prompts = []
        for row, turns in self.examples:
            try:
                windows = windows_of(runner, prompt_of(runner, row, turns))
            except InputError:
                if not self.skips_bad_rows:
                    raise
                continue
            for window in windows:
                prompts.append(window)
                tokens -= len(window.token_ids)
                if tokens <= 0:
                    return prompts
        if not prompts:
            raise InputError(f"No row of {self.name} gives this model two tokens. Give --data with longer ones.")
        return prompts


def _good_examples(rows: Rows) -> list[CalibrationRow]:
    """Reads rows that the user has not named for this command, and so says nothing of their faults."""

    def read(number: int) -> tuple[Row, list[Turn]]:
        row = rows[number]
        return row, read_example(row)

    checked = check_rows(range(len(rows))[:_MOST_ROWS], read, Findings(), rows.options.workers)
    return [(row, turns) for _, row, turns in checked if turns]
