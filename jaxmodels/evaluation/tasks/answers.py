"""Tasks that score a greedy reply: by exact match, as JSON, by its error rate, or by the user's functions alone."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxmodels.data.rows.forms import holds_conversation, is_plain_text, plain_text, question_and_answers
from jaxmodels.data.rows.row import Row
from jaxmodels.data.rows.turns import Turn, text_of
from jaxmodels.data.sources.opening import Rows
from jaxmodels.errors import InputError
from jaxmodels.evaluation.own_metrics import with_own_metrics
from jaxmodels.evaluation.reply_functions import Rollouts
from jaxmodels.evaluation.task import EvalOptions, Result, Task
from jaxmodels.evaluation.tasks.json_answers import json_answers, spell_answer
from jaxmodels.evaluation.tasks.json_values import JsonScore, score_json
from jaxmodels.evaluation.tasks.normalization import answer_tokens, is_exact_match
from jaxmodels.evaluation.written_replies import as_written
from jaxmodels.inference.generation import Reply
from jaxmodels.inference.requests import Request
from jaxmodels.inference.runner import Runner
from jaxmodels.inference.session import check_prompt
from jaxmodels.inference.transcription import Recording
from jaxmodels.inputs.prompt import Prompt, content_parts, user_turn
from jaxmodels.metrics import ratio, word_errors, words
from jaxmodels.progress import log

_LEAST_NEW_TOKENS = 128


@dataclass(frozen=True)
class AnsweredRow:
    messages: list[Turn]
    answers: tuple[str, ...]


class _AskedRow(NamedTuple):
    row: Row
    original_prompt: str | list[Turn]
    answers: tuple[str, ...]


class ReplyTask(Task):
    generates_replies = True

    def __init__(self, rows: Rows, options: EvalOptions, limit: int | None = None) -> None:
        super().__init__(rows, options, limit)
        self._reply_parts: list[list[Reply]] = []
        """The replies to each row's conversations, once it has run."""
        for own_metric in options.own_metrics:
            own_metric.check_parameters(self._asked_rows())

    def _asked_rows(self) -> list[_AskedRow]:
        asked_rows = []
        for row, example in zip(self.rows, self.examples, strict=True):
            prompt = example.messages if holds_conversation(row) else text_of(example.messages[-1])
            asked_rows.append(_AskedRow(row, prompt, example.answers))
        return asked_rows

    def counted(self, runner: Runner) -> Result:
        result = super().counted(runner)
        if not self.options.own_metrics:
            return result
        replies = [_joined(parts) for parts in self._reply_parts]
        texts = [" ".join(as_written(parts, runner.checkpoint)) for parts in self._reply_parts]
        rollouts = Rollouts(self._asked_rows(), replies, texts, self.options.progress)
        return with_own_metrics(result, self.options.own_metrics, rollouts)

    def parse(self, row: Row) -> AnsweredRow:
        messages, answers = question_and_answers(row)
        if not answers:
            row.refuse("answer", "the expected reply")
        if not all(map(self.words, answers)):
            raise InputError(f"{row.place}: the answer has no words. Give the expected reply as `answer`.")
        return AnsweredRow(messages, tuple(answers))

    def words(self, text: str) -> list[str]:
        return words(text, spell_digits=self.options.spell_digits)

    def conversations(self, runner: Runner, example: AnsweredRow) -> list[list[Turn]]:
        """Returns what the model is asked for one row. The replies to several are joined."""
        return [example.messages]

    def replies(self, runner: Runner) -> Iterator[tuple[AnsweredRow, dict[str, Any]]]:
        """Yields each example with the start of its sample, which holds the model's reply."""
        prompt_counts: dict[int, int] = {}

        def count_prompts(row: Row, example: AnsweredRow) -> None:
            prompt_counts[id(row)] = len(self._prompts(runner, row, example))

        self.check_with_model(count_prompts)
        pairs = list(zip(self.rows, self.examples, strict=True))
        total = sum(prompt_counts.values())
        limit = self.options.max_new_tokens or self._room_for_the_answers(runner)
        options = Request(max_new_tokens=limit, temperature=0)
        prompts = (prompt for row, example in pairs for prompt in self._prompts(runner, row, example))
        generations = (runner.generation(prompt, options) for prompt in prompts)
        replies = runner.replies(generations, total, self.batch_size, "Answering")
        self.cut_replies = sum(reply.finish_reason != "stop" for reply in replies)
        if self.cut_replies:
            log.warning("%d of %d replies were cut at --max-new-tokens %d.", self.cut_replies, total, limit)
        if split_clips := sum(count > 1 for count in prompt_counts.values()):
            log.info("%d clips were longer than the model can hear, and were transcribed in parts.", split_clips)
        remaining = iter(replies)
        self._reply_parts = [list(itertools.islice(remaining, prompt_counts[id(row)])) for row in self.rows]
        for (row, example), parts in zip(pairs, self._reply_parts, strict=True):
            yield example, {"row": row.place, "answers": example.answers, "reply": _joined(parts).answer}

    def _room_for_the_answers(self, runner: Runner) -> int:
        """A reply that is cut before the length of its answer could never be right."""
        answers = (answer for example in self.examples for answer in example.answers)
        longest = max((len(runner.tokenizer.encode(answer)) for answer in answers), default=0)
        return max(_LEAST_NEW_TOKENS, 2 * longest)

    def _prompts(self, runner: Runner, row: Row, example: AnsweredRow) -> list[Prompt]:
        with row.blamed():
            prompts = [self.question(runner, row, turns) for turns in self.conversations(runner, example)]
            for prompt in prompts:
                check_prompt(runner.module, prompt, room=1)
        return prompts


def _joined(parts: Sequence[Reply]) -> Reply:
    """Makes one reply of those to the parts of a long clip."""
    if len(parts) == 1:
        return parts[0]
    answer = " ".join(part.answer for part in parts)
    cut_parts = [part for part in parts if part.finish_reason != "stop"]
    return Reply(
        parts[0].prompt_token_ids,
        text=answer,
        answer=answer,
        token_ids=[token for part in parts for token in part.token_ids],
        logprobs=[logprob for part in parts for logprob in part.logprobs],
        finish_reason=cut_parts[0].finish_reason if cut_parts else "stop",
    )


class RepliesAlone(ReplyTask):
    """Has no metric but the user's own. It reads rows as GRPO does, so they need no answer."""

    def parse(self, row: Row) -> AnsweredRow:
        if is_plain_text(row):
            row.notes.add("The prompt is continued as it is, with no chat template.")
            return AnsweredRow([dict(user_turn(plain_text(row)))], ())
        messages, answers = question_and_answers(row)
        return AnsweredRow(messages, tuple(answers))

    def question(self, runner: Runner, row: Row, turns: list[Turn], *, await_reply: bool = True) -> Prompt:
        if is_plain_text(row):
            return runner.prompt(turns, raw=True)
        return super().question(runner, row, turns, await_reply=await_reply)

    def run(self, runner: Runner) -> Result:
        return Result({}, [sample for _, sample in self.replies(runner)])


class ExactMatch(ReplyTask):
    def words(self, text: str) -> list[str]:
        # Digits that are spelt out leave no number for a sign to belong to.
        return super().words(text) if self.options.spell_digits else answer_tokens(text)

    def run(self, runner: Runner) -> Result:
        samples = []
        for example, sample in self.replies(runner):
            is_correct = is_exact_match(sample["reply"], example.answers, self.words)
            samples.append({**sample, "correct": is_correct})
        return Result({"exact_match": ratio([sample["correct"] for sample in samples])}, samples)


class JsonMatch(ReplyTask):
    def parse(self, row: Row) -> AnsweredRow:
        spell_answer(row)
        messages, answers = question_and_answers(row)
        return AnsweredRow(messages, tuple(json_answers(row, answers, "--task json")))

    def run(self, runner: Runner) -> Result:
        samples = []
        for example, sample in self.replies(runner):
            samples.append(sample | score_json(sample["reply"], example.answers)._asdict())
        return Result({name: ratio([sample[name] for sample in samples]) for name in JsonScore._fields}, samples)


class WordErrorRate(ReplyTask):
    unit = "word"
    needs_medium = True

    def parse(self, row: Row) -> AnsweredRow:
        example = super().parse(row)
        if len(example.answers) > 1:
            row.refuse("answer", "one transcript")
        parts = (part for message in example.messages for part in content_parts(message))
        if self.needs_medium and all(part["type"] == "text" for part in parts):
            row.refuse("audio", "the path of the clip to transcribe")
        return example

    def conversations(self, runner: Runner, example: AnsweredRow) -> list[list[Turn]]:
        """Cuts the last turn's clip at its pauses, if it is longer than the model can hear."""
        *earlier, last = example.messages
        parts = content_parts(last)
        clips = [part for part in parts if part["type"] == "audio"]
        if len(clips) != 1:
            return [example.messages]
        (clip,) = clips
        sounds = Recording(runner, clip["audio"]).sounds()
        if len(sounds) == 1:
            return [example.messages]
        conversations = []
        for sound in sounds:
            content = [{**part, "audio": sound} if part is clip else part for part in parts]
            conversations.append([*earlier, {**last, "content": content}])
        return conversations

    def run(self, runner: Runner) -> Result:
        samples = []
        for example, sample in self.replies(runner):
            reference = self.words(example.answers[0])
            errors = word_errors(reference, self.words(sample["reply"]))
            samples.append({**sample, "errors": errors, f"{self.unit}s": len(reference)})
        rate = ratio([sample["errors"] for sample in samples], [sample[f"{self.unit}s"] for sample in samples])
        return Result({f"{self.unit}_error_rate": rate}, samples)


class CharacterErrorRate(WordErrorRate):
    """Spaces do not count, as in FLEURS's languages that are scored by character."""

    unit = "character"
    needs_medium = False

    def words(self, text: str) -> list[str]:
        return list("".join(super().words(text)))
