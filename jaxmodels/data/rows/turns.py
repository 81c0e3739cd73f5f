"""Turns the messages of ShareGPT, LLaVA, OpenAI and TRL into the chat form of transformers."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from jaxmodels.data.rows.cells import is_empty, listed, parsed
from jaxmodels.data.rows.tools import standard_call, standard_results
from jaxmodels.errors import InputError
from jaxmodels.inputs.embedded import unwrapped
from jaxmodels.inputs.media import TOWER_OF
from jaxmodels.inputs.prompt import Message, content_parts, standard_part

Turn = dict[str, Any]
Segment = tuple[str, bool]
"""A stretch of a turn's text, and whether it is learnt."""
SEGMENTS = "learnt_segments"
"""The key of a turn's reasoning and text as segments, where its `weight` does not hold for all of them."""

# Templates print any role as it is, so a reply under an unknown name would be misspelt and go unscored.
ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
    "system": "system",
    "developer": "developer",
}
_KEYS = {"from": "role", "value": "content", "reasoning": "reasoning_content", "thinking": "reasoning_content"}
INLINE_THOUGHT = re.compile(r"\s*(?:<think>|<\|channel>thought)(.*?)(?:</think>|<channel\|>)(.*)", re.DOTALL)
"""Matches a reply that starts with its reasoning. The groups are the reasoning and the answer."""
KNOWN_KEYS = (
    "role",
    "content",
    "reasoning_content",
    "tool_calls",
    "tool_responses",
    "tool_call_id",
    "weight",
    SEGMENTS,
)


def standard_turn(message: Any) -> Turn:
    """Returns the turn with standard keys. A medium that is only a placeholder is None, until `place_media`."""
    if not isinstance(message, Mapping):
        raise InputError('a message must be an object such as {"role": "user", "content": "Hello"}.')
    turn = _with_standard_keys(message)
    role = str(turn.get("role")).casefold()
    if role not in ROLES:
        raise InputError(f"a message has the role {turn.get('role')!r}. Use system, user, assistant or tool.")
    turn["role"] = ROLES[role]

    # ShareGPT gives a call as the content of a role of its own, and OpenAI's older form under a key.
    function_call = turn.pop("content" if role == "function_call" else "function_call", None)
    tool_calls = turn.pop("tool_calls", None) or None
    calls = listed(parsed(tool_calls, "tool_calls")) + listed(parsed(function_call, role))
    if calls:
        turn["tool_calls"] = [standard_call(call) for call in calls]
    if "tool_responses" in turn:
        turn["tool_responses"] = standard_results(turn["tool_responses"])
    if turn.get("weight", 1) not in (0, 1):
        raise InputError(f"a message has the weight {turn['weight']!r}. Give 1 to train on it, or 0 not to.")

    content = turn.get("content", "" if calls or "tool_responses" in turn else None)
    is_listed_result = turn["role"] == "tool" and isinstance(content, list) and not _are_parts(content)
    if type(content) in (int, float) or is_listed_result:
        content = json.dumps(content, ensure_ascii=False)
    turn["content"] = [standard_part(part) for part in content] if isinstance(content, list | tuple) else content
    # Some forms, such as Ollama's, keep a turn's media beside its text.
    for kind in TOWER_OF:
        sources = listed(turn.pop(kind, None)) + listed(turn.pop(f"{kind}s", None))
        media = [unwrapped(source) for source in sources if not is_empty(source)]
        place_media([turn], kind, media, roles=[turn["role"]])
    return turn


def _with_standard_keys(message: Mapping[str, Any]) -> Turn:
    """Drops the null values. An unknown key keeps its spelling, and so does a second spelling of a known one."""
    turn: Turn = {}
    for key, value in message.items():
        if value is None:
            continue
        folded = str(key).casefold()
        name = _KEYS.get(folded, folded)
        is_known = name in KNOWN_KEYS or name == "function_call"
        turn[name if is_known and name not in turn else key] = value
    return turn


def _are_parts(content: list[Any]) -> bool:
    kinds = (part.get("type") if isinstance(part, Mapping) else None for part in content)
    return all(re.search("text|image|audio|video", str(kind)) for kind in kinds)


def place_media(turns: list[Turn], kind: str, sources: list[Any], roles: Collection[str] = ("user",)) -> None:
    """Puts each medium at its placeholder. If there is none, all go before the text of the first user's turn."""
    if not sources:
        return
    tag = re.compile(f"\n?<{kind}>$|<{kind}>\n?")
    waiting = []
    for turn in turns:
        content = turn["content"]
        if turn["role"] in (*roles, "tool") and isinstance(content, str) and tag.search(content):
            turn["content"] = [{"type": "text", "text": content}]
        if isinstance(turn["content"], list):
            turn["content"] = [piece for part in turn["content"] for piece in _split_at(tag, kind, part)]
            waiting += [part for part in turn["content"] if part["type"] == kind and part[kind] is None]
    if waiting and len(waiting) != len(sources):
        raise InputError(f"there are {len(waiting)} placeholders for {len(sources)} {kind} inputs. Give one for each.")
    for part, source in zip(waiting, sources, strict=False):
        part[kind] = source
    if not waiting:
        turn_for_media = next((turn for turn in turns if turn["role"] in roles), None)
        if turn_for_media is None:
            raise InputError(f"there is no user's turn to put the {kind} in. Add one.")
        _insert_before_text(turn_for_media, [{"type": kind, kind: source} for source in sources])


def _insert_before_text(turn: Turn, media: list[dict[str, Any]]) -> None:
    parts = turn["content"] if isinstance(turn["content"], list) else content_parts(turn)
    first_text = next((index for index, part in enumerate(parts) if part["type"] == "text"), len(parts))
    turn["content"] = [*parts[:first_text], *media, *parts[first_text:]]


def _split_at(tag: re.Pattern[str], kind: str, part: dict[str, Any]) -> list[dict[str, Any]]:
    if not tag.search(part.get("text") or ""):
        return [part]
    pieces: list[dict[str, Any]] = []
    for text in tag.split(part["text"]):
        if text:
            pieces.append({"type": "text", "text": text})
        pieces.append({"type": kind, kind: None})
    return pieces[:-1]


def text_of(turn: Message) -> str:
    return "".join(part.get("text", "") for part in content_parts(turn))
