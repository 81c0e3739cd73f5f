"""Turns a row of data into the tokens that a model reads, and marks those that the loss is taken on."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.data.examples.marked_chat import MARK, ChatRendering, render_row
from jaxmodels.data.examples.targets import ReplyBounds, split_targets
from jaxmodels.data.rows.forms import conversation, is_plain_text, plain_text
from jaxmodels.data.rows.row import Row
from jaxmodels.data.rows.turns import Turn
from jaxmodels.errors import InputError
from jaxmodels.inputs.media import TOWER_OF, Media
from jaxmodels.inputs.prompt import Prompt, PromptBuilder, user_turn
from jaxmodels.inputs.text.tokenizer import shared_length


@dataclass(frozen=True)
class TokenExample:
    prompt: Prompt
    scored: np.ndarray
    """Whether each token is a target."""
    has_text: bool
    """True for plain text, which may be split anywhere. A conversation is never split."""
    thinks: bool | None = None
    """Whether it stands under the thinking prompt, if the chat template has such a switch."""

    @property
    def length(self) -> int:
        return len(self.scored)

    @property
    def most_targets(self) -> int:
        return int(self.scored[1:].sum())

    @property
    def media(self) -> tuple[Media, ...]:
        return self.prompt.media


class TokenExampleMaker:
    def __init__(self, checkpoint: Checkpoint, max_image_tokens: int | None = None) -> None:
        self.checkpoint = checkpoint
        self.tokenizer = checkpoint.tokenizer
        self.builder = PromptBuilder(self.tokenizer, checkpoint.processor(checkpoint.parts))
        if max_image_tokens:
            checkpoint.parts_for("image")
            self.builder.processor.set_max_image_tokens(max_image_tokens)
        self._bounds: dict[bool, ReplyBounds] = {}

    def __call__(self, row: Row) -> TokenExample:
        with row.blamed():
            if is_plain_text(row):
                example = self.of_text(plain_text(row), ends=not row.continues)
            else:
                turns = [self.with_decoded_media(turn) for turn in conversation(row)]
                if not any(turn["role"] == "assistant" for turn in turns):
                    row.fail("there is no assistant reply. Add one, or name its column as in --columns answer=NAME")
                example = self.of_conversation(row, turns)
            row.finish(learns_replies=True)
            return example

    def of_text(self, text: str, *, ends: bool = True) -> TokenExample:
        prompt = Prompt(())
        if text:
            prompt = self.builder.raw([user_turn(text)])
            if ends:
                prompt = self._with_end_token(prompt)
        return self.checked_example(prompt, np.ones(len(prompt.token_ids), bool), is_text=True)

    def of_conversation(self, row: Row, turns: list[Turn]) -> TokenExample:
        if self.tokenizer.template is None and "messages" not in row and len(turns) == 2:
            return self._completion(turns)
        return self._chat(row, turns)

    def check_vocabulary(self, prompt: Prompt) -> None:
        vocab_size = self.checkpoint.decoder_config.vocab_size
        if max(prompt.token_ids, default=0) >= vocab_size:
            raise InputError(f"the tokenizer gave an id past the model's {vocab_size}. Give the model's own.")

    def checked_example(self, prompt: Prompt, scored: np.ndarray, *, is_text: bool) -> TokenExample:
        """Clears `scored` at the first token and at the placeholders, which cannot be targets."""
        scored[:1] = False
        scored[list(prompt.placeholders)] = False
        if not is_text and not scored.any():
            raise InputError("there is no reply to learn from. Add one after a user's turn, with no `weight` of 0.")
        self.check_vocabulary(prompt)
        return TokenExample(prompt, scored, is_text)

    def with_decoded_media(self, turn: Turn) -> Turn:
        if not isinstance(turn["content"], list):
            return turn
        return turn | {"content": [self._decoded_part(part) for part in turn["content"]]}

    def _decoded_part(self, part: dict[str, Any]) -> dict[str, Any]:
        kind = part["type"]
        if kind == "text":
            return part
        self.checkpoint.require(TOWER_OF[kind])
        return {"type": kind, kind: self.builder.processor.prepare(kind, part[kind])}

    @property
    def _end_id(self) -> int | None:
        """The token without which the model would not learn to stop."""
        eos_id = self.tokenizer.eos_id
        return min(self.checkpoint.stop_ids, default=None) if eos_id is None else eos_id

    def _with_end_token(self, prompt: Prompt) -> Prompt:
        end_id = self._end_id
        if end_id is None or end_id == prompt.token_ids[-1]:
            return prompt
        return replace(prompt, token_ids=(*prompt.token_ids, end_id))

    def _completion(self, turns: list[Turn]) -> TokenExample:
        """Joins a prompt and its completion, for a model that has no chat template."""
        if any(turn.get("reasoning_content") or turn.get("tool_calls") for turn in turns):
            raise InputError("reasoning and calls need a chat template. Give a folder that has one with --tokenizer.")
        whole = self._with_end_token(self.builder.raw(turns))
        start = shared_length(self.builder.raw(turns[:1]).token_ids, whole.token_ids)
        return self.checked_example(whole, np.arange(len(whole.token_ids)) >= start, is_text=False)

    def _chat(self, row: Row, turns: list[Turn]) -> TokenExample:
        if self.tokenizer.template is None:
            raise InputError(
                f"there is no chat template beside {self.tokenizer.file}. Give a folder that has one with "
                "--tokenizer, or give rows of `text`, or of a `prompt` and its `completion`."
            )
        chat = render_row(self.builder, row, turns)
        bounds = self._reply_bounds(chat)
        stretches = split_targets(chat, bounds, self.builder.template, row.notes)
        ends_with_reply = len(stretches) > 1 and not stretches[-1].strip()
        is_unclosed = ends_with_reply and not bounds.closer.search(stretches[-2])
        if is_unclosed and self._end_id is not None and not row.as_version2:
            stretches[-2] += self.tokenizer.token(self._end_id)
            stretches[-1] = ""
        prompt, scored = self._tokenize_stretches(stretches, self.builder.media(turns))
        return replace(self.checked_example(prompt, scored, is_text=False), thinks=chat.thinks)

    def _tokenize_stretches(self, stretches: list[str], media: list[Media]) -> tuple[Prompt, np.ndarray]:
        """Tokenises what `split_targets` returns as one text, and tells which tokens the scored stretches cover."""
        # The divider keeps the stretches' bounds while the media's placeholders grow.
        divider = MARK.format("")
        divided, media = self.builder.expand(divider.join(stretches), media)
        stretches = divided.split(divider)
        text = "".join(stretches)
        prompt = self.builder.tokenize(text, media)
        ends = list(itertools.accumulate(len(stretch) for stretch in stretches))
        scored_characters = list(zip(ends[::2], ends[1::2], strict=False))
        scored = np.zeros(len(prompt.token_ids), bool)
        for span in self.tokenizer.token_spans(text, prompt.token_ids, scored_characters):
            scored[span] = True
        return prompt, scored

    def _reply_bounds(self, chat: ChatRendering) -> ReplyBounds:
        thinks = bool(chat.variables.get("enable_thinking"))
        if thinks not in self._bounds:
            stop_ids = [stop_id for stop_id in self.checkpoint.stop_ids if self.tokenizer.has(stop_id)]
            stop_tokens = [self.tokenizer.token(stop_id) for stop_id in stop_ids]
            self._bounds[thinks] = ReplyBounds.of(self.builder, {"enable_thinking": thinks}, stop_tokens)
        return self._bounds[thinks]
