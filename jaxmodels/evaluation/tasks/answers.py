"""Tasks that compare a greedy reply with an answer: exact match and word error rate."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from jaxmodels.data.rows.forms import question_and_answers
from jaxmodels.data.rows.row import Row
from jaxmodels.data.rows.turns import Turn
from jaxmodels.errors import InputError
from jaxmodels.evaluation.task import Result, Task
from jaxmodels.evaluation.tasks.normalization import answer_tokens
from jaxmodels.inference.requests import Request
from jaxmodels.inference.runner import Runner
from jaxmodels.inference.session import check_prompt
from jaxmodels.inference.transcription import Recording
from jaxmodels.inputs.prompt import Prompt, content_parts
from jaxmodels.metrics import ratio, word_errors, words
from jaxmodels.progress import log

_LEAST_NEW_TOKENS = 128


@dataclass(frozen=True)
class AnsweredRow:
    messages: list[Turn]
    answers: tuple[str, ...]


class ReplyTask(Task):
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
        answers = (reply.answer for reply in replies)
        for row, example in pairs:
            reply = " ".join(itertools.islice(answers, prompt_counts[id(row)]))
            yield example, {"row": row.place, "answers": example.answers, "reply": reply}

    def _room_for_the_answers(self, runner: Runner) -> int:
        """A reply that is cut before the length of its answer could never be right."""
        answers = (answer for example in self.examples for answer in example.answers)
        return max(_LEAST_NEW_TOKENS, 2 * max(len(runner.tokenizer.encode(answer)) for answer in answers))

    def _prompts(self, runner: Runner, row: Row, example: AnsweredRow) -> list[Prompt]:
        with row.blamed():
            prompts = [self.question(runner, row, turns) for turns in self.conversations(runner, example)]
            for prompt in prompts:
                check_prompt(runner.module, prompt, room=1)
        return prompts


class ExactMatch(ReplyTask):
    def words(self, text: str) -> list[str]:
        # Digits that are spelt out leave no number for a sign to belong to.
        return super().words(text) if self.options.spell_digits else answer_tokens(text)

    def run(self, runner: Runner) -> Result:
        samples = []
        for example, sample in self.replies(runner):
            is_correct = self.words(sample["reply"]) in map(self.words, example.answers)
            samples.append({**sample, "correct": is_correct})
        return Result({"exact_match": ratio([sample["correct"] for sample in samples])}, samples)


class WordErrorRate(ReplyTask):
    unit = "word"

    def parse(self, row: Row) -> AnsweredRow:
        example = super().parse(row)
        if len(example.answers) > 1:
            row.refuse("answer", "one transcript")
        if not any(part["type"] != "text" for message in example.messages for part in content_parts(message)):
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
