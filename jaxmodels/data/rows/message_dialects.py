"""Rewrites the messages of ms-swift, LLaMA-Factory, axolotl and Anthropic into those that `turns.py` reads."""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jaxmodels.data.rows.cells import as_boolean, listed, parsed
from jaxmodels.data.rows.tools import standard_call
from jaxmodels.data.rows.turns import INLINE_THOUGHT, ROLES, SEGMENTS, Segment, Turn
from jaxmodels.errors import InputError

_CALL = "function_call"
_OTHER_ROLES = {
    "tool_call": _CALL,
    **dict.fromkeys(("bot", "chatgpt"), "assistant"),
    **dict.fromkeys(("observation", "observations", "tool_response", "function_response"), "tool"),
}
# Whether a turn is learnt, in the words of OpenAI, ms-swift, LLaMA-Factory, axolotl and others.
_MARKS = (
    "weight",
    "loss",
    "loss_scale",
    "loss_weight",
    "train",
    "training",
    "trainable",
    "loss_mask",
    "step_loss_mask",
)
# torchtune marks the turns that are not learnt.
_INVERTED_MARK = "masked"
# Only axolotl learns a user's turn that has its mark.
_MARKS_FOR_ANY_ROLE = ("train", "training")
_DETAILS = {
    "content": ("train_detail", "training_detail"),
    "reasoning_content": ("reasoning_train_detail", "reasoning_training_detail"),
}
_OFFSETS = ("begin_offset", "end_offset")
_TAGGED_PICTURE = re.compile(r"<img>([^<>]+\.(?:png|jpe?g|webp|bmp|gif)|(?:https?|data):[^<>]+)</img>", re.IGNORECASE)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def holds_messages(value: Any) -> bool:
    """An object with a `role` or a `from` may also be an answer to extract, such as a job title or an invoice."""
    first = next(iter(listed(value)), None)
    if not isinstance(first, Mapping):
        return False
    fields = {str(key).casefold(): field for key, field in first.items()}
    if not fields.keys() & {"role", "from"}:
        return False
    role = str(fields.get("role", fields.get("from"))).casefold().replace("-", "_")
    return role in ROLES or role in _OTHER_ROLES or bool(fields.keys() & {"content", "value"})


def standard_messages(messages: Sequence[Any], ignores: Callable[[str], bool]) -> list[Any]:
    """Messages that are standard already come back as they are. So does anything else, for `turns.py` to refuse."""
    if not all(isinstance(message, Mapping) for message in messages) or all(map(_is_plain, messages)):
        return list(messages)
    turns: list[Turn] = []
    for original in messages:
        message = {key: value for key, value in original.items() if value is not None and not ignores(key)}
        for turn, goes_on in _turns_of(message):
            if goes_on and turns and turns[-1].get("role") == "assistant":
                turns[-1] = _joined(turns[-1], turn)
            else:
                turns.append(turn)
    _number_parallel_calls(turns)
    return [_with_segments(turn) for turn in turns]


def _is_plain(message: Mapping[str, Any]) -> bool:
    is_standard = message.get("role") in ("system", "user", "assistant") and isinstance(message.get("content"), str)
    return is_standard and len(message) == 2 and not _TAGGED_PICTURE.search(message["content"])


def _turns_of(message: Turn) -> Iterator[tuple[Turn, bool]]:
    """Yields each turn that a message holds, and whether it continues the assistant's turn before it."""
    asker = next((key for key in ("human", "user") if key in message), None)
    replier = next((key for key in ("assistant", "gpt", "bot") if key in message), None)
    if asker and replier:  # A whole exchange, as ms-swift and The Cauldron have them.
        yield {"role": "user", "content": message.pop(asker)}, False
        message |= {"role": "assistant", "content": message.pop(replier)}
    folded = {str(key).casefold(): key for key in message}
    for standard, sharegpt in (("role", "from"), ("content", "value")):
        key = folded.get(standard, folded.get(sharegpt))
        if key is not None:
            message[standard] = message.pop(key)
    spelt = str(message.get("role")).casefold().replace("-", "_")
    role = _OTHER_ROLES.get(spelt, spelt)
    if role not in ROLES:
        yield message, False
        return
    message["role"] = ROLES[role]
    goes_on = role == _CALL or (message["role"] == "assistant" and bool({"loss", "loss_scale"} & message.keys()))
    if role == _CALL:
        message |= _calls_in(message.pop("content", None))
    if "content" not in message and isinstance(message.get("refusal"), str):
        message["content"] = message.pop("refusal")
    if message["role"] == "user" and isinstance(message.get("content"), str):
        message["content"] = _with_tagged_pictures(message["content"])
    results = _take_special_parts(message)
    _take_marks(message)
    yield from ((result, False) for result in results)
    if not results or message["content"]:
        yield message, goes_on


def _with_tagged_pictures(text: str) -> str | list[dict[str, str]]:
    """ms-swift lets a text name its pictures in place."""
    pieces = _TAGGED_PICTURE.split(text)
    parts = [
        {"type": "image", "url": piece} if number % 2 else {"type": "text", "text": piece}
        for number, piece in enumerate(pieces)
        if piece
    ]
    return parts if len(pieces) > 1 else text


def _calls_in(content: Any) -> Turn:
    """LLaMA-Factory allows a thought before a call's JSON, and tags around it."""
    text = ""
    if isinstance(content, str) and not content.lstrip().startswith(("{", "[")):
        if tagged := _TAGGED_CALL.findall(content):
            calls = [call for call_json in tagged for call in listed(parsed(call_json, "tool_call"))]
            return {"content": _TAGGED_CALL.sub("", content).strip(), "tool_calls": calls}
        if thought := INLINE_THOUGHT.fullmatch(content):
            text = content[: thought.start(2)]
            content = thought[2]
    return {"content": text, "tool_calls": listed(parsed(content, "tool_call"))}


def _take_special_parts(turn: Turn) -> list[Turn]:
    """Moves the parts that are reasoning or calls to their keys, and returns those that are results as turns."""
    if isinstance(turn.get("reasoning_content"), list):
        turn["reasoning_content"] = [_standard_part(part) for part in turn["reasoning_content"]]
    if not isinstance(turn.get("content"), list):
        return []
    parts = []
    results = []
    for part in turn["content"]:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind in ("reasoning", "thinking"):
            turn["reasoning_content"] = [*listed(turn.get("reasoning_content")), _standard_part(part)]
        elif kind in ("tool_call", "tool_use"):
            call = part.get("value") or part.get(kind) or part
            turn["tool_calls"] = [*listed(turn.get("tool_calls")), *listed(parsed(call, kind))]
        elif kind == "tool_result":
            content = part.get("content", "")
            if isinstance(content, list):
                content = [_standard_part(inner) for inner in content]
            results.append({"role": "tool", "tool_call_id": part.get("tool_use_id"), "content": content})
        else:
            # A tool's list may be its result, and no list of parts.
            parts.append(part if turn["role"] == "tool" and kind is None else _standard_part(part))
    were_all_taken = bool(turn["content"]) and not parts
    turn["content"] = "" if were_all_taken else parts
    return results


def _standard_part(part: Any) -> Any:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, Mapping):
        return part
    kind = part.get("type", "text")
    if kind in ("text", "reasoning", "thinking", "refusal"):
        texts = (part.get(key) for key in ("text", "value", "content", kind))
        marks = {key: part[key] for key in _MARKS if part.get(key) is not None}
        return {"type": "text", "text": next((text for text in texts if text is not None), None), **marks}
    source = part.get("value") or part.get("source")
    return {"type": kind, "url": source} if source is not None else part


def _take_marks(turn: Turn) -> None:
    """Sets the turn's `weight` and `SEGMENTS` from whichever marks it has."""
    is_reply = turn["role"] == "assistant"
    is_asked_for = any(as_boolean(turn.get(key)) for key in _MARKS_FOR_ANY_ROLE)
    if isinstance(turn.get("content"), list):  # ms-swift may give a mark for each part.
        for key in _MARKS:
            if not isinstance(turn.get(key), list):
                continue
            marks = turn.pop(key)
            if len(marks) != len(turn["content"]):
                raise InputError(f"a message has {len(marks)} values of `{key}`. Give one for each of its parts.")
            turn["content"] = [{**part, key: mark} for part, mark in zip(turn["content"], marks, strict=True)]
    mark = _take_mark(turn)
    is_learnt = (mark is not False) if is_reply else is_asked_for
    if is_reply and not is_learnt:
        turn["weight"] = 0
    turn[SEGMENTS] = _take_segments(turn, "reasoning_content", is_learnt) + _take_segments(turn, "content", is_learnt)
    if isinstance(turn.get("reasoning_content"), list):
        turn["reasoning_content"] = "".join(str(part.get("text") or "") for part in turn["reasoning_content"])


def _take_mark(holder: dict[str, Any]) -> bool | None:
    """Removes a turn's or a part's marks. One that says not to learn it outweighs the others."""
    keys = [key for key in holder if str(key).casefold() in (*_MARKS, _INVERTED_MARK)]
    marks = []
    for key in keys:
        value = holder.pop(key)
        mark = as_boolean(value)
        if mark is None:
            raise InputError(
                f"a message has the {key} {json.dumps(value, default=repr):.40}. Give 1 to train on it, or 0 not to, "
                f"or leave that out with --columns ignore={key}."
            )
        marks.append(not mark if key.casefold() == _INVERTED_MARK else mark)
    return all(marks) if marks else None


def _take_segments(turn: Turn, key: str, is_learnt: bool) -> list[Segment]:
    value = turn.get(key)
    details = [detail for name in _DETAILS[key] for detail in listed(turn.pop(name, None))]
    if details and isinstance(value, str):
        return _segments_by_offsets(value, details, "weight" not in turn)
    if details:
        raise InputError(f"a message has `{_DETAILS[key][0]}`, but its `{key}` is no text. Mark its parts instead.")
    if isinstance(value, str):
        return [(value, is_learnt)]
    segments = []
    text_parts = [part for part in listed(value) if isinstance(part, dict) and part.get("type") == "text"]
    for part in text_parts:
        mark = _take_mark(part)
        segments.append((str(part["text"] or ""), is_learnt if mark is None else mark))
    return segments


def _segments_by_offsets(text: str, details: Sequence[Any], may_be_learnt: bool) -> list[Segment]:
    """Reads axolotl's ranges of characters, which include their ends. What none of them marks is not learnt."""
    learnt = [False] * len(text)
    for detail in details:
        if not isinstance(detail, Mapping) or any(type(detail.get(key)) is not int for key in _OFFSETS):
            raise InputError('each of `train_detail` must be such as {"begin_offset": 0, "end_offset": 8, "train": 1}.')
        span = slice(detail["begin_offset"], detail["end_offset"] + 1)
        is_learnt = may_be_learnt and bool(as_boolean(detail.get("train")))
        learnt[span] = [is_learnt] * len(learnt[span])
    runs = itertools.groupby(zip(text, learnt, strict=True), key=lambda pair: pair[1])
    return [("".join(character for character, _ in run), is_learnt) for is_learnt, run in runs]


def _joined(first: Turn, second: Turn) -> Turn:
    """Joins two pieces of one reply, such as its text and its calls. The last says whether its end is learnt."""
    if first.get("tool_calls") and first.get("weight", 1) != second.get("weight", 1):
        raise InputError("only some of a turn's calls are marked to be learnt. Give them all the same mark.")
    turn = {key: value for key, value in first.items() if key != "weight"} | second
    start = first.get("content") or ""
    end = second.get("content") or ""
    if isinstance(start, str) and isinstance(end, str):
        turn["content"] = start + end
    else:
        turn["content"] = [_standard_part(part) for part in listed(start or None) + listed(end or None)]
    turn[SEGMENTS] = first[SEGMENTS] + second[SEGMENTS]
    if calls := [call for piece in (first, second) for call in listed(parsed(piece.get("tool_calls"), "tool_calls"))]:
        turn["tool_calls"] = calls
    return turn


def _number_parallel_calls(turns: list[Turn]) -> None:
    """Results with no name or id answer the calls in order. A template needs ids to tell which answers which."""
    for number, turn in enumerate(turns):
        calls = turn.get("tool_calls")
        if not isinstance(calls, list) or len(calls) < 2:
            continue
        results = turns[number + 1 : number + 1 + len(calls)]
        are_bare = all(
            result.get("role") == "tool" and not {"name", "tool_call_id"} & result.keys() for result in results
        )
        if are_bare and len(results) == len(calls):
            turn["tool_calls"] = [standard_call(call) for call in calls]
            for place, (call, result) in enumerate(zip(turn["tool_calls"], results, strict=True)):
                result["tool_call_id"] = call.setdefault("id", f"call{number:03}{place:02}")


def _with_segments(turn: Turn) -> Turn:
    """Keeps the segments only where they say more than the turn's `weight` does."""
    marks = {is_learnt for text, is_learnt in turn.get(SEGMENTS, ()) if text}
    is_reply = turn.get("role") == "assistant"
    if is_reply and marks == {False} and not turn.get("tool_calls"):
        turn["weight"] = 0
    is_learnt_whole = is_reply and "weight" not in turn
    if marks <= {is_learnt_whole}:
        turn.pop(SEGMENTS, None)
    return turn
