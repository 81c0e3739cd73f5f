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
from jaxmodels.inference.prefill import prefill_together
from jaxmodels.inference.prefix_cache import PrefixCache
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
    row_number: int
    first_scored: int
    prompt: Prompt | None
    """None for a row with media, which are prepared again in their turn, so that memory holds only one batch."""


class Continuations(NamedTuple):
    """Prompts that start with the same context."""

    shared_length: int
    prompts: list[Prompt]


class Perplexity(Task):
    def parse(self, row: Row) -> str | list[Turn]:
        if has_plain_text(row):
            return plain_text(row)
        template_variables(row)
        return conversation(row)

    def run(self, runner: Runner) -> Result:
        window_size, stride = self._window_and_stride(runner.module.decoder_config.max_position_embeddings)
        self.check_with_model(functools.partial(self._prompt, runner))
        windows: list[_Window] = []
        digest = hashlib.sha256()
        for number, row in enumerate(self.rows):
            prompt = self._prompt(runner, row, self.examples[number])
            ids = prompt.token_ids
            digest.update(np.delete(np.array(ids, np.int64), list(prompt.placeholders)).tobytes())
            if prompt.media:
                windows.append(_Window(len(ids), number, 1, None))
                continue
            if len(ids) > window_size:
                log.info(
                    "%s: %d tokens, scored in windows of %d that advance by %d.",
                    row.place,
                    len(ids),
                    window_size,
                    stride,
                )
            for start, first_scored, end in strided_windows(len(ids), window_size, stride):
                # A later window's first token is only context, and a family that has a BOS expects it there.
                first_id = ids[start] if runner.tokenizer.bos_id is None else runner.tokenizer.bos_id
                window_prompt = Prompt((first_id, *ids[start + 1 : end]))
                windows.append(_Window(end - start, number, first_scored - start, window_prompt))
        if not windows:
            raise InputError(f"{self.rows[0].place}: perplexity needs at least two tokens. Give a longer text.")
        losses = self._losses_by_row(runner, windows)
        samples = [
            {"row": row.place, "tokens": len(row_losses), "loss": float(np.mean(row_losses)) if row_losses else None}
            for row, row_losses in zip(self.rows, losses, strict=True)
        ]
        return Result({"perplexity": perplexity(np.concatenate(losses))}, samples, digest.digest())

    def _losses_by_row(self, runner: Runner, windows: list[_Window]) -> list[list[float]]:
        windows = sorted(windows, key=lambda window: -window.length)
        batch_size = min(self.batch_size, max(_TOKENS_PER_BATCH // windows[0].length, 1))
        losses: list[list[float]] = [[] for _ in self.rows]
        for batch in batches(windows, batch_size, "Perplexity", "window"):
            prompts = [
                window.prompt or self._prompt(runner, self.rows[window.row_number], self.examples[window.row_number])
                for window in batch
            ]
            session = runner.session(len(batch))
            session.reserve(batch[0].length)
            session.prefill(prompts, [window.first_scored - 1 for window in batch])
            for window, prompt, scores in zip(batch, prompts, session.score(prompts), strict=True):
                unscored = [position - window.first_scored for position in prompt.placeholders]
                losses[window.row_number].extend(-np.delete(scores.logprobs, unscored))
        return losses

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
        prefixes = runner.prefix_cache()
        for batch in batches(pairs, self.batch_size, "Multiple choice", "row"):
            contexts = [self._continuations(runner, row, question) for row, question in batch]
            scores = score_continuations(runner, contexts, prefixes)
            for (row, question), choice_scores in zip(batch, scores, strict=True):
                logprobs = [float(choice.logprobs.sum()) for choice in choice_scores]
                per_character = np.divide(logprobs, [len(choice) for choice in question.choices])
                samples.append(
                    {
                        "row": row.place,
                        "answer": question.answer,
                        "chosen": int(np.argmax(logprobs)),
                        "chosen_per_character": int(per_character.argmax()),
                        "logprobs": logprobs,
                    }
                )
        metrics = {
            "accuracy": ratio([sample["chosen"] == sample["answer"] for sample in samples]),
            "accuracy_per_character": ratio([sample["chosen_per_character"] == sample["answer"] for sample in samples]),
        }
        return Result(metrics, samples)

    def _continuations(self, runner: Runner, row: Row, question: Question) -> Continuations:
        """Returns a prompt of the context followed by each choice."""
        with row.blamed():
            if isinstance(question.context, str):
                # Tokenised whole, since a choice's first token may take in the space before it.
                context = runner.prompt(question.context, raw=True)
                prompts = [runner.prompt(_joined(question.context, choice), raw=True) for choice in question.choices]
            else:
                context = self.question(runner, row, question.context)
                replies = [tuple(runner.tokenizer.encode(choice, start=False)) for choice in question.choices]
                prompts = [replace(context, token_ids=context.token_ids + reply) for reply in replies]
            for prompt in prompts:
                check_prompt(runner.module, prompt)
            shared = shared_length(context.token_ids, *(prompt.token_ids for prompt in prompts))
            if not shared:
                raise InputError("the prompt merges with the choices' first token. Give a longer prompt.")
        return Continuations(shared, prompts)


def _joined(text: str, choice: str) -> str:
    has_space = choice[0].isspace() or text[-1:].isspace()
    return text + choice if has_space else f"{text} {choice}"


def score_continuations(runner: Runner, contexts: Sequence[Continuations], prefixes: PrefixCache) -> list[list[Scores]]:
    """Scores the prompts past their shared length. Each context is prefilled once, for all its prompts."""
    session = runner.session(len(contexts))
    longest = max(len(prompt.token_ids) for context in contexts for prompt in context.prompts)
    session.reserve(longest)
    stops = [context.shared_length - 1 for context in contexts]
    prefill_together(session, [context.prompts[0] for context in contexts], stops, prefixes)
    scores: list[list[Scores]] = [[] for _ in contexts]
    for index in range(max(len(context.prompts) for context in contexts)):
        # A context with fewer prompts repeats its last, to fill its row of the batch.
        prompts = [context.prompts[min(index, len(context.prompts) - 1)] for context in contexts]
        with session.branch(longest) as branch:
            batch_scores = branch.score(prompts)
        for row, row_scores in enumerate(batch_scores):
            if index < len(contexts[row].prompts):
                scores[row].append(row_scores)
    return scores
