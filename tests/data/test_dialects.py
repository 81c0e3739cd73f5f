"""The forms that ms-swift, LLaMA-Factory, axolotl and OpenAI document give what our own spelling gives."""

import json

import pytest

from jaxmodels.data.rows.answers import choices_of
from jaxmodels.data.sources.opening import open_rows
from jaxmodels.errors import InputError
from tests.inference.scripted import TOOLS, with_markers
from tests.support import FIXTURES, SQUARE, write_rows

CALL = {"name": "tide", "arguments": {"port": "Oban"}}


def turn(role, content, **keys):
    return {"role": role, "content": content, **keys}


ASK, ANSWER, WRONG = turn("user", "Bin day?"), turn("assistant", "Friday"), turn("assistant", "No idea")
CALLING = turn("assistant", "", tool_calls=[{"type": "function", "function": CALL}])
CHAT = {"messages": [ASK, ANSWER]}
LOOP = {"tools": TOOLS, "messages": [ASK, CALLING, turn("tool", "12:40"), ANSWER]}
PAIR = {"prompt": [ASK], "chosen": [ANSWER], "rejected": [WRONG]}


@pytest.fixture
def preview(run, tmp_path):
    def preview(row, *flags):
        data = write_rows(tmp_path / "rows.jsonl", [row])
        return run("preview", "--ckpt", with_markers("qwen3_5"), "--data", data, "--json", *flags)

    return preview


def sharegpt(*pairs):
    return [{"from": who, "value": text} for who, text in pairs]


SAME = {
    "parts with a value": (
        {"messages": [turn(each["role"], [{"type": "text", "value": each["content"]}]) for each in (ASK, ANSWER)]},
        CHAT,
    ),
    "ms-swift's exchanges": ({"conversation": [{"human": "Bin day?", "assistant": "Friday"}]}, CHAT),
    "ms-swift's further names": ({"problem": "Bin day?", "solution": "Friday"}, CHAT),
    "ms-swift's reply in two pieces": (
        {"messages": [ASK, turn("assistant", "Fri", loss_scale=1), turn("assistant", "day", loss_scale=1)]},
        CHAT,
    ),
    "messages that a table has left as text": ({"prompt": json.dumps([ASK]), "completion": json.dumps([ANSWER])}, CHAT),
    "ms-swift's plain text": ({"messages": [ANSWER]}, {"text": "Friday"}),
    "ms-swift's agents": (
        {
            "tools": json.dumps(TOOLS),
            "messages": [ASK, turn("tool_call", json.dumps(CALL)), turn("tool_response", "12:40"), ANSWER],
        },
        LOOP,
    ),
    "LLaMA-Factory's tagged call": (
        {
            "tools": json.dumps([TOOLS[0]["function"]]),
            "conversations": sharegpt(
                ("human", "Bin day?"),
                ("function_call", f"<tool_call>{json.dumps(CALL)}</tool_call>"),
                ("observation", "12:40"),
                ("gpt", "Friday"),
            ),
        },
        LOOP,
    ),
    "a call as a part": (
        LOOP
        | {
            "messages": [
                ASK,
                turn("assistant", [{"type": "tool_call", "value": json.dumps(CALL)}]),
                *LOOP["messages"][2:],
            ]
        },
        LOOP,
    ),
    "ms-swift's rejected response": (CHAT | {"rejected_response": "No idea"}, PAIR),
    "ms-swift's rejected messages": (CHAT | {"rejected_messages": [ASK, WRONG]}, PAIR),
    "LLaMA-Factory's pairs": (
        {
            "conversations": sharegpt(("human", "Bin day?")),
            "chosen": {"from": "gpt", "value": "Friday"},
            "rejected": {"from": "gpt", "value": "No idea"},
        },
        PAIR,
    ),
    "axolotl's pairs": ({"instruction": "Bin day?", "chosen_response": "Friday", "rejected_response": "No idea"}, PAIR),
    "OpenAI's pairs": (
        {"input": {"messages": [ASK]}, "preferred_output": [ANSWER], "non_preferred_output": [WRONG]},
        PAIR,
    ),
}


@pytest.mark.parametrize(("theirs", "ours"), SAME.values(), ids=SAME)
def test_another_trainers_row(preview, theirs, ours):
    flags = ("--objective", "dpo" if ours is PAIR else "sft")
    assert preview(theirs, *flags).json == preview(ours, *flags).json


@pytest.mark.parametrize(
    "mark",
    [
        {"weight": 0},
        {"loss": False},
        {"loss_scale": 0},
        {"loss_weight": 0.0},
        {"train": False},
        {"training": False},
        {"masked": True},
    ],
    ids=str,
)
def test_a_turn_that_is_marked_is_not_learnt(preview, mark):
    (row,) = preview({"messages": [ASK, turn("assistant", "Tuesday", **mark), turn("user", "Sure?"), ANSWER]}).json[
        "rows"
    ]
    assert "Tuesday" in row["text"]
    assert "Tuesday" not in "".join(row["targets"])
    assert "Friday" in "".join(row["targets"])


@pytest.mark.parametrize(
    "reply",
    [
        turn("assistant", [{"type": "text", "text": "Tuesday?", "train": False}, {"type": "text", "text": " Friday"}]),
        turn("assistant", "Tuesday? Friday", train_detail=[{"begin_offset": 8, "end_offset": 14, "train": True}]),
    ],
)
def test_a_part_that_is_marked_is_not_learnt(preview, reply):
    (row,) = preview({"messages": [ASK, reply]}).json["rows"]
    assert "Tuesday" not in "".join(row["targets"])
    assert " Friday<|im_end|>" in row["targets"]


@pytest.mark.parametrize(
    ("row", "phrase"),
    [
        (CHAT | {"label": False}, "a bad one"),
        ({"instruction": "1+1?", "output": "3", "reflection": "No.", "corrected": "2"}, "answer=corrected"),
        (CHAT | {"kto_tag": False}, "a bad one"),
        ({"messages": [ASK, turn("assistant", "Friday", loss_scale=2.5)]}, "Give 1 to train on it"),
        (
            {"messages": [turn("user", "<ref-object>?"), turn("assistant", "<bbox>")], "objects": {"ref": ["a"]}},
            "<bbox>",
        ),
    ],
)
def test_what_would_be_learnt_wrongly_is_refused(preview, row, phrase):
    preview(row).assert_refused("line 1", phrase)


def test_ms_swifts_tag_for_a_picture(preview):
    rows = {"messages": [turn("user", f"<img>{SQUARE}</img>Bin day?"), ANSWER]}, CHAT | {"image": SQUARE}
    theirs, ours = (preview(row, "--ckpt", FIXTURES / "gemma4").json for row in rows)
    assert theirs == ours


def test_an_answer_that_is_one_choices_letter_and_anothers_text_is_refused():
    row = {"prompt": "Universal donor?", "choices": ["O", "A", "B", "AB"]}
    assert choices_of(open_rows([row | {"answer": 0}])[0])[1] == 0
    with pytest.raises(InputError, match="both the text of one choice and the index or letter of another"):
        choices_of(open_rows([row | {"answer": "A"}])[0])
