"""Tasks that score given text: perplexity and multiple choice."""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jaxmodels.data.rows.answers import CHOICES_NOT_SHOWN, choices_of
from jaxmodels.data.rows.forms import conversation, has_plain_text, plain_text, question_and_answers, template_variables
from jaxmodels.data.rows.row import Row
from jaxmodels.data.rows.turns import Turn
from jaxmodels.errors import InputError
from jaxmodels.evaluation.task import Result, Task, batches
from jaxmodels.inference.passes import Scores
from jaxmodels.inference.runner import Runner
from jaxmodels.inference.session import check_prompt
from jaxmodels.inputs.prompt import Prompt
from jaxmodels.inputs.text.tokenizer import shared_length
from jaxmodels.metrics import perplexity, ratio
from jaxmodels.progress import log

_LONGEST_DEFAULT_WINDOW = 8192
# Long windows are batched less, since each row's cache grows with them.
_TOKENS_PER_BATCH = 16_384


def strided_windows(length: int, window: int, stride: int) -> Iterator[tuple[int, int, int]]:
    """Yields each window's (start, first scored token, end). Every token but the first is scored once."""
    scored = 1
    end = min(window, length)
    while scored < length:
        yield max(end - window, 0), scored, end
        scored = end
        end = min(end + stride, length)


class _Window(NamedTuple):
    length: int
    row: int
    first_scored: int
    prompt: Prompt | None


class Perplexity(Task):
    def parse(self, row: Row) -> str | list[Turn]:
        if has_plain_text(row):
            return plain_text(row)
        template_variables(row)
        return conversation(row)

    def run(self, runner: Runner) -> Result:
        window, stride = self._window_and_stride(runner.module.decoder_config.max_position_embeddings)
        self.check_with_model(functools.partial(self._prompt, runner))
        pieces: list[_Window] = []
        digest = hashlib.sha256()
        for number, row in enumerate(self.rows):
            prompt = self._prompt(runner, row, self.examples[number])
            ids = prompt.token_ids
            digest.update(np.delete(np.array(ids, np.int64), list(prompt.placeholders)).tobytes())
            if prompt.media:
                # The media are prepared again when their turn comes, so that memory holds only one batch of them.
                pieces.append(_Window(len(ids), number, 1, None))
                continue
            if len(ids) > window:
                log.info(
                    "%s: %d tokens, scored in windows of %d that advance by %d.", row.place, len(ids), window, stride
                )
            for start, first, end in strided_windows(len(ids), window, stride):
                # A later window's first token is only context, and a family that has a BOS expects it there.
                head = ids[start] if runner.tokenizer.bos_id is None else runner.tokenizer.bos_id
                pieces.append(_Window(end - start, number, first - start, Prompt((head, *ids[start + 1 : end]))))
        if not pieces:
            raise InputError(f"{self.rows[0].place}: perplexity needs at least two tokens. Give a longer text.")
        pieces.sort(key=lambda piece: -piece.length)
        losses: list[list[float]] = [[] for _ in self.rows]
        size = min(self.batch_size, max(_TOKENS_PER_BATCH // pieces[0].length, 1))
        for batch in batches(pieces, size, "Perplexity", "window"):
            prompts = [
                prompt or self._prompt(runner, self.rows[number], self.examples[number])
                for _, number, _, prompt in batch
            ]
            session = runner.session(len(batch))
            session.reserve(batch[0].length)
            session.prefill(prompts, [first - 1 for _, _, first, _ in batch])
            for (_, number, first, _), prompt, scores in zip(batch, prompts, session.score(prompts), strict=True):
                losses[number].extend(-np.delete(scores.logprobs, [slot - first for slot in prompt.placeholders]))
        samples = [
            {"row": row.place, "tokens": len(each), "loss": float(np.mean(each)) if each else None}
            for row, each in zip(self.rows, losses, strict=True)
        ]
        return Result({"perplexity": perplexity(np.concatenate(losses))}, samples, digest.digest())

    def _prompt(self, runner: Runner, row: Row, example: str | list[Turn]) -> Prompt:
        with row.blamed():
            if isinstance(example, str):
                return runner.prompt(example, raw=True) if example else Prompt(())
            prompt = self.question(runner, row, example, await_reply=False)
            if prompt.media:
                check_prompt(runner.module, prompt)
        return prompt

    def _window_and_stride(self, context: int) -> tuple[int, int]:
        window = self.options.window or min(context, _LONGEST_DEFAULT_WINDOW)
        stride = self.options.stride or window // 2
        if not 0 < stride < window <= context:
            raise InputError(
                f"The window is {window} tokens and the stride {stride}. "
                f"Give a --window of at most the model's context, {context}, and a smaller --stride."
            )
        return window, stride


@dataclass(frozen=True)
class Question:
    context: str | list[Turn]
    """A text that each choice continues, or a conversation that each choice answers."""
    choices: tuple[str, ...]
    answer: int


class MultipleChoice(Task):
    def parse(self, row: Row) -> Question:
        choices, index = choices_of(row)
        turns, _ = question_and_answers(row)
        row.notes.discard(CHOICES_NOT_SHOWN)
        is_plain = "messages" not in row and len(turns) == 1 and isinstance(turns[0]["content"], str)
        context = turns[0]["content"] if is_plain and not template_variables(row) else turns
        return Question(context, tuple(choices), index)

    def run(self, runner: Runner) -> Result:
        samples: list[dict[str, Any]] = []
        self.check_with_model(functools.partial(self._continuations, runner))
        pairs = list(zip(self.rows, self.examples, strict=True))
        for batch in batches(pairs, self.batch_size, "Multiple choice", "row"):
            scores = score_continuations(runner, [self._continuations(runner, *pair) for pair in batch])
            for (row, question), choices in zip(batch, scores, strict=True):
                logprobs = [float(each.logprobs.sum()) for each in choices]
                per_character = np.divide(logprobs, [len(choice) for choice in question.choices])
                picks = {"chosen": int(np.argmax(logprobs)), "chosen_per_character": int(per_character.argmax())}
                samples.append({"row": row.place, "answer": question.answer, **picks, "logprobs": logprobs})
        names = {"accuracy": "chosen", "accuracy_per_character": "chosen_per_character"}
        metrics = {name: ratio([each[key] == each["answer"] for each in samples]) for name, key in names.items()}
        return Result(metrics, samples)

    def _continuations(self, runner: Runner, row: Row, question: Question) -> tuple[int, list[Prompt]]:
        """Returns how many tokens the choices share, and a prompt of the context followed by each choice."""
        with row.blamed():
            if isinstance(text := question.context, str):
                # Tokenised whole, since a choice's first token may take in the space before it.
                context = runner.prompt(text, raw=True)
                gap = "" if text[-1:].isspace() else " "
                joined = [text + (choice if choice[0].isspace() else gap + choice) for choice in question.choices]
                prompts = [runner.prompt(each, raw=True) for each in joined]
            else:
                context = self.question(runner, row, text)
                replies = [tuple(runner.tokenizer.encode(choice, start=False)) for choice in question.choices]
                prompts = [replace(context, token_ids=context.token_ids + reply) for reply in replies]
            for prompt in prompts:
                check_prompt(runner.module, prompt)
            shared = shared_length(*(each.token_ids for each in (context, *prompts)))
            if not shared:
                raise InputError("the prompt merges with the choices' first token. Give a longer prompt.")
        return shared, prompts


def score_continuations(runner: Runner, contexts: Sequence[tuple[int, list[Prompt]]]) -> list[list[Scores]]:
    """Scores the prompts past their shared length. Each context is prefilled once, and its KV cache is copied."""
    session = runner.session(len(contexts))
    session.reserve(max(len(prompt.token_ids) for _, prompts in contexts for prompt in prompts))
    session.prefill([prompts[0] for _, prompts in contexts], [shared - 1 for shared, _ in contexts])
    columns = [
        session.fork().score([prompts[min(index, len(prompts) - 1)] for _, prompts in contexts])
        for index in range(max(len(prompts) for _, prompts in contexts))
    ]
    return [[column[row] for column in columns[: len(prompts)]] for row, (_, prompts) in enumerate(contexts)]
