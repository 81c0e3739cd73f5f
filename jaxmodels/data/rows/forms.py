"""The forms that a row may take. Here alone they become one: a conversation, or else plain text."""

import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from jaxmodels.data.rows.answers import answers_of
from jaxmodels.data.rows.cells import listed, parsed
from jaxmodels.data.rows.message_dialects import holds_messages
from jaxmodels.data.rows.row import Row
from jaxmodels.data.rows.tools import calls_in, standard_tool
from jaxmodels.data.rows.turns import INLINE_THOUGHT, Turn, place_media, standard_turn, text_of
from jaxmodels.inputs.embedded import unwrapped
from jaxmodels.inputs.media import TOWER_OF, TRANSCRIPTION_PROMPT
from jaxmodels.inputs.prompt import content_parts

_DEFAULT_PROMPTS = {"audio": TRANSCRIPTION_PROMPT, "image": "Describe this image.", "video": "Describe this video."}
_MEDIA_TAG = re.compile(r"^<(image|audio|video)>\n|\n<(image|audio|video)>$")
SIDES = ("chosen", "rejected")
_SEVERAL_ANSWERS = "Of several answers, only the first is used."
_FORMS = "Give `messages`, `prompt` and `answer`, or `text`, or name your own as in --columns prompt=NAME,answer=NAME"


def has_plain_text(row: Row) -> bool:
    if "text" not in row:  # Collections of lines, such as WikiText, have rows that are empty.
        return row.is_empty_text
    return "messages" not in row and not _has_media(row)


def is_plain_text(row: Row) -> bool:
    """Tells whether to train on `text` as it is, and refuses a row that could be read either way."""
    rival_fields = [name for name in ("prompt", "answer") if name in row]
    if not has_plain_text(row) or not rival_fields:
        return has_plain_text(row)
    names_text = row.columns.names("text")
    names_rival = any(row.columns.names(name) for name in rival_fields)
    if names_text != names_rival:
        if names_text:
            for name in rival_fields:
                row.notes.add(f"The `{name}` is not used.")
                row.take(name)
        return names_text
    # Alpaca's copies on the hub hold the prompt and the answer once more, in a template of their own.
    text = row.peek("text")
    values = [row.peek("prompt"), row.peek("answer")]
    if isinstance(text, str) and all(isinstance(value, str) and value in text for value in values):
        return False
    row.fail(
        "it can be read as plain `text`, or as a `prompt` and its `answer`. Choose with --columns text=text, or "
        "with --columns ignore=text"
    )


def plain_text(row: Row) -> str:
    if row.is_empty_text:
        row.notes.add("The `text` is empty, so there is nothing to score.")
    return row.text("text", "")


def conversation(row: Row) -> list[Turn]:
    """Returns the row as messages in the transformers chat form, with its media in place and any reply last."""
    if "chosen" in row and "rejected" in row and "messages" not in row and "answer" not in row:
        row.fail(
            "it holds a preference, which is for `--objective dpo`. To train on the better reply alone, give "
            f"--columns answer={row.column_of('chosen')},ignore={row.column_of('rejected')}"
        )
    with row.blamed():
        turns = _question(row)
        has_reply = "answer" in row or (turns[-1]["role"] == "assistant" and not row.as_version2)
        if row.peek("label") is False and has_reply:
            row.fail(
                "its `label` of false marks its answer as a bad one. Remove such rows, or give --columns ignore=label"
            )
        if turns[-1]["role"] != "assistant" or "messages" not in row:
            reply = _reply(row)
            # In sets of preferences, an answer is often the whole conversation, its prompt included.
            turns = reply if _goes_on_from(turns, reply) else turns + reply
        _add_system_and_media(row, turns)
    _note_replies(row, turns)
    return turns


def preference(row: Row) -> tuple[list[Turn], list[list[Turn]]]:
    """Returns the prompt, and the chosen and the rejected reply. Two texts that hold their own prompt give no turns."""
    # Beside `rejected`, the row's usual reply may stand for `chosen`.
    implies_chosen = "rejected" in row and ("messages" in row or "answer" in row)
    for side in SIDES:
        if side not in row and not (side == "chosen" and implies_chosen):
            row.refuse(side, "a reply. --objective dpo takes a `prompt` with a `chosen` and a `rejected` reply")
    has_prompt = any(name in row for name in ("messages", "prompt", "input", *TOWER_OF))
    if not has_prompt and not any(_holds_turns(row, side) for side in SIDES):
        return [], []
    _refuse_two_prompts(row)
    with row.blamed():
        turns, replies = _prompt_and_replies(row)
        if not turns or turns[-1]["role"] == "assistant" or not all(map(_starts_as_reply, replies)):
            row.fail(
                "`chosen` and `rejected` must be two replies to one prompt, which ends with a user's or a tool's turn"
            )
        if any(part["type"] != "text" for reply in replies for turn in reply for part in content_parts(turn)):
            row.fail("a reply holds a medium. Put it into the prompt")
        _add_system_and_media(row, turns)
    _note_replies(row, itertools.chain(turns, *replies))
    return turns, replies


def _starts_as_reply(turns: list[Turn]) -> bool:
    return bool(turns) and turns[0]["role"] == "assistant"


def holds_conversation(row: Row) -> bool:
    return "messages" in row or _holds_turns(row, "prompt")


def _prompt_and_replies(row: Row) -> tuple[list[Turn], list[list[Turn]]]:
    rejected = _side(row, "rejected")
    if "chosen" not in row and "answer" not in row:  # ms-swift's `messages` end with the chosen reply.
        whole = _turns(row, "messages")
        if rejected[0]["role"] != "assistant":
            return _shared_prompt(row, whole, rejected)
        asked = max((number + 1 for number, turn in enumerate(whole) if turn["role"] == "user"), default=0)
        return whole[:asked], [whole[asked:], rejected]
    replies = [_side(row, "chosen" if "chosen" in row else "answer"), rejected]
    if all(reply[0]["role"] == "assistant" for reply in replies):
        return _question(row), replies
    return _shared_prompt(row, *replies)


def _refuse_two_prompts(row: Row) -> None:
    """ms-swift lets the rejected side have media and tools of its own. Both sides here share one prompt."""
    for field in (*TOWER_OF, "tools"):
        column = f"rejected_{field.removesuffix('s')}s"
        if column in row.unclaimed and listed(row.values[column]) not in ([], listed(row.peek(field))):
            row.fail(f"its `{column}` differ from those of the chosen reply. Give both replies the same prompt")


def _side(row: Row, name: str) -> list[Turn]:
    return _turns(row, name) if _holds_turns(row, name) else [{"role": "assistant", "content": row.text(name)}]


def _shared_prompt(row: Row, chosen: list[Turn], rejected: list[Turn]) -> tuple[list[Turn], list[list[Turn]]]:
    """Splits two whole conversations where they part. The row may repeat its prompt, or the chosen one, beside them."""
    pairs = zip(chosen[:-1], rejected[:-1], strict=False)
    shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
    texts = {text_of(turn).strip() for turn in chosen}
    for name in ("messages", "prompt"):
        repeated = _texts(_turns(row, name)) if _holds_turns(row, name) else [row.text(name, "")]
        if not {text.strip() for text in repeated} <= {"", *texts}:
            row.fail(f"its `{name}` is not what `chosen` starts with. Leave it out with --columns ignore={name}")
    return chosen[:shared], [chosen[shared:], rejected[shared:]]


def _goes_on_from(turns: list[Turn], longer: list[Turn]) -> bool:
    return len(longer) > len(turns) and _texts(longer[: len(turns)]) == _texts(turns)


def _texts(turns: list[Turn]) -> list[str]:
    return [text_of(turn) for turn in turns]


def _add_system_and_media(row: Row, turns: list[Turn]) -> None:
    if "system" in row and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": row.text("system")})
    for kind in TOWER_OF:
        place_media(turns, kind, [unwrapped(source) for source in row.media_sources(kind)])
    for turn in turns:
        parts = content_parts(turn)
        is_text = turn["role"] == "user" and all(part["type"] == "text" for part in parts)
        tag = _MEDIA_TAG.search(text_of(turn)) if is_text and not _has_media(row) else None
        if tag:
            row.fail(f"it has {tag[0].strip()}, and no medium for it. Name one with --columns, or remove the tag")
        if isinstance(turn["content"], list):
            turn["content"] = [_with_medium(row, part) for part in parts]


def _note_replies(row: Row, turns: Iterable[Turn]) -> None:
    replies = (turn for turn in turns if turn["role"] == "assistant")
    row.replies = "\n".join(f"{turn.get('reasoning_content', '')} {text_of(turn)}" for turn in replies)


def question_and_answers(row: Row) -> tuple[list[Turn], list[str]]:
    """Returns the conversation without its last reply, and the replies that count as right."""
    turns = conversation(row)
    row.notes.discard(_SEVERAL_ANSWERS)
    template_variables(row)
    reply = turns.pop() if turns[-1]["role"] == "assistant" and len(turns) > 1 else None
    if reply and reply.get("tool_calls"):
        row.fail("its last reply is a call, which cannot be compared with a text. Score it by perplexity")
    if "answer" in row and not _holds_turns(row, "answer"):
        answers = answers_of(row)
    else:
        answers = [text_of(reply)] if reply else []
    thoughts = [INLINE_THOUGHT.fullmatch(answer) for answer in answers]
    if any(thoughts) or (reply and reply.get("reasoning_content")):
        row.notes.add("The reasoning of the expected reply is not used.")
    answers = [thought[2].lstrip() if thought else answer for answer, thought in zip(answers, thoughts, strict=True)]
    return turns, answers


def template_variables(row: Row) -> dict[str, Any]:
    """Returns what the row hands to the chat template beside its messages."""
    with row.blamed():
        variables = parsed(row.take("chat_template_kwargs"), "chat_template_kwargs") or {}
        if not isinstance(variables, Mapping) or variables.keys() & {"messages", "self"}:
            row.refuse("chat_template_kwargs", "an object of the template's other arguments")
        variables = dict(variables)
        if tools := listed(parsed(row.take("tools"), "tools") or variables.get("tools")):
            variables["tools"] = [standard_tool(tool) for tool in tools]
        return variables


def _has_media(row: Row) -> bool:
    return any(kind in row for kind in TOWER_OF)


def _turns(row: Row, name: str) -> list[Turn]:
    messages = parsed(row.take(name), name)
    if name in SIDES and isinstance(messages, Mapping):  # LLaMA-Factory's form.
        messages = [messages]
    if not isinstance(messages, list) or not messages:
        row.refuse(name, "a list of messages")
    turns = []
    for turn in messages:
        if isinstance(turn, Mapping):
            turn = {key: turn[key] for key in turn if not row.columns.ignores(key)}
            if {"user", "assistant"} <= turn.keys():  # The Cauldron's form, with a whole exchange in each.
                turns.append({"role": "user", "content": turn.pop("user")})
                turn |= {"role": "assistant", "content": turn.pop("assistant")}
        turns.append(turn)
    return [standard_turn(turn) for turn in turns]


def _holds_turns(row: Row, name: str) -> bool:
    return holds_messages(row.peek(name))


def _question(row: Row) -> list[Turn]:
    if holds_conversation(row):
        return _turns(row, "messages" if "messages" in row else "prompt")
    if "prompt" in row or "input" in row:
        paragraphs = [row.text("prompt", ""), row.text("input", "")]
        text = "\n\n".join(filter(None, paragraphs))
    elif kind := next((kind for kind in _DEFAULT_PROMPTS if kind in row), None):
        text = _DEFAULT_PROMPTS[kind]
        row.notes.add(f'There is no prompt, so a language model is given "{text}"')
    else:
        row.fail(f"`prompt` is absent. {_FORMS}")
    history = listed(parsed(row.take("history"), "history"))
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        row.refuse("history", "a list of pairs, each of a prompt and its answer")
    messages = []
    for prompt, answer in history:
        messages += [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    messages.append({"role": "user", "content": text})
    return [standard_turn(message) for message in messages]


def _reply(row: Row) -> list[Turn]:
    if _holds_turns(row, "answer"):
        return _turns(row, "answer")
    if "answer" in row:
        texts = answers_of(row)
    else:
        caption = "text" if "text" in row else "caption"
        texts = [row.first_text(caption)] if _has_media(row) and caption in row else []
    if not texts:
        return []
    if len(texts) > 1:
        row.notes.add(_SEVERAL_ANSWERS)
    reply: Turn = {"role": "assistant", "content": texts[0]}
    calls = calls_in(texts[0]) if "tools" in row else []
    if calls:
        reply |= {"content": "", "tool_calls": calls}
    if "reasoning" in row:
        reply["reasoning_content"] = row.text("reasoning")
    return [reply]


def _with_medium(row: Row, part: Mapping[str, Any]) -> Mapping[str, Any]:
    kind = part["type"]
    return part if kind == "text" else {"type": kind, kind: row.located(kind, part[kind])}
