"""LibriSpeech and FLEURS, with the prompt of lmms-eval and the text normalisers of Whisper."""

from collections.abc import Callable

from whisper_normalizer.basic import BasicTextNormalizer
from whisper_normalizer.english import EnglishTextNormalizer

from jaxmodels.data.rows.row import Row
from jaxmodels.data.sources.opening import Rows
from jaxmodels.errors import InputError
from jaxmodels.evaluation.task import EvalOptions
from jaxmodels.evaluation.tasks.answers import AnsweredRow, WordErrorRate
from jaxmodels.inputs.prompt import user_turn
from jaxmodels.settings import split_names

_PROMPT = "Please recognize the speech and only output the recognized content:"

# Each language by the start of its subset's name, and as the `language` column has it.
_ENGLISH = ("en", "english")
_WITHOUT_SPACES = split_names(
    "cmn, yue, ja, th, lo, my, mandarin chinese, cantonese chinese, japanese, thai, lao, burmese"
)


def _english_normalizer() -> Callable[[str], str]:
    normalizer = EnglishTextNormalizer()
    # The package has four rules that Whisper's own normaliser lacks.
    for word in ("kinda", "sorta", "dunno", "cause"):
        normalizer.replacers.pop(rf"\b{word}\b", None)
    return normalizer


class _Transcription(WordErrorRate):
    def __init__(self, rows: Rows, options: EvalOptions, limit: int | None, language: str) -> None:
        language = language.casefold().partition("_")[0]
        by_character = language in _WITHOUT_SPACES
        self.unit = "character" if by_character else "word"
        is_english = language in _ENGLISH
        self._normalize = _english_normalizer() if is_english else BasicTextNormalizer(split_letters=by_character)
        super().__init__(rows, options, limit)
        if not any(self.words(example.answers[0]) for example in self.examples):
            raise InputError(f"The transcripts of {rows.name} have no words once they are normalised. Give more rows.")

    def words(self, text: str) -> list[str]:
        return self._normalize(text).split()

    def parse(self, row: Row) -> AnsweredRow:
        """Takes a transcript such as "hmm" too, which is normalised to nothing. Its clip may still have insertions."""
        # A field that --columns names comes first.
        fields = sorted(("caption", "text", "answer"), key=lambda name: not row.columns.names(name))
        field = next((name for name in fields if name in row), "answer")
        transcript = row.required_text(field, "the transcript")
        return AnsweredRow([dict(user_turn(_PROMPT, audio=[row.medium("audio")]))], (transcript,))


class LibriSpeech(_Transcription):
    def __init__(self, rows: Rows, options: EvalOptions, limit: int | None = None) -> None:
        super().__init__(rows, options, limit, "en")


class Fleurs(_Transcription):
    def __init__(self, rows: Rows, options: EvalOptions, limit: int | None = None) -> None:
        self._language = rows[0].values.get("language")
        if not (language := self._language or rows.options.subset):
            raise InputError(
                f"{rows.name} does not say its language, which decides the normaliser. Add a `language` column, "
                "or keep it in a subfolder such as de_de and name that with --subset."
            )
        super().__init__(rows, options, limit, str(language))

    def parse(self, row: Row) -> AnsweredRow:
        language = row.values.get("language")
        if language != self._language:
            row.fail(f"its language is {language}, and the first row's {self._language}. Choose one with --subset")
        return super().parse(row)
