"""Turns rows of any form into the prompts on which a model is watched."""

from jaxmodels.data.rows.forms import SIDES, conversation, has_plain_text, plain_text, preference, template_variables
from jaxmodels.data.rows.row import Row
from jaxmodels.data.rows.turns import Turn
from jaxmodels.inference.runner import Runner
from jaxmodels.inference.session import check_prompt
from jaxmodels.inputs.prompt import Prompt, user_turn

_TEXT_WINDOW = 1024

CalibrationRow = tuple[Row, list[Turn]]


def read_example(row: Row) -> list[Turn]:
    """Of a preference, it takes the chosen reply."""
    if has_plain_text(row):
        text = plain_text(row)
        turns = [dict(user_turn(text))] if text else []
    elif all(side in row for side in SIDES) and "answer" not in row:
        question, replies = preference(row)
        turns = question + replies[0] if replies else [dict(user_turn(row.text("chosen")))]
        template_variables(row)
    else:
        turns = conversation(row)
        template_variables(row)
    row.finish()
    return turns


def prompt_of(runner: Runner, row: Row, messages: list[Turn]) -> Prompt:
    with row.blamed():
        raw = has_plain_text(row) or runner.tokenizer.template is None
        prompt = runner.prompt(messages, raw, await_reply=False, variables=template_variables(row))
        if prompt.media:
            check_prompt(runner.module, prompt)
    return prompt


def windows_of(runner: Runner, prompt: Prompt) -> list[Prompt]:
    """Cuts a long text into pieces. Each starts with the BOS, if the family has one, in place of its first token."""
    if prompt.media:
        return [prompt]
    ids = prompt.token_ids
    bos_id = runner.tokenizer.bos_id
    size = min(_TEXT_WINDOW, runner.module.decoder_config.max_position_embeddings)
    pieces = (ids[start : start + size] for start in range(0, len(ids) - 1, size))
    return [Prompt(piece if bos_id is None else (bos_id, *piece[1:])) for piece in pieces]
