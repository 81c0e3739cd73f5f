"""Each common form of row trains as the same conversation written as `messages`."""

import base64
import json

import numpy as np
import pytest
from PIL import Image

from jaxmodels import InputError
from jaxmodels.data.checking import read_checked
from jaxmodels.data.sources.opening import open_rows
from jaxmodels.data.sources.options import DataOptions
from jaxmodels.evaluation.suite import BUNDLED
from tests.support import CLIP, FIXTURES, SQUARE, write_rows
from tests.training.rig import objective

FORMS = FIXTURES / "data-forms"
DIGIT, SPEECH = (
    {"type": kind, kind: str(FORMS / name)}
    for kind, name in (("image", "digits/1739.png"), ("audio", "speech/00.flac"))
)
PARITY = {"type": "text", "text": "Even or odd?"}


def exchange(question, answer, *before):
    question = (
        [{"type": "text", "text": each} if isinstance(each, str) else each for each in question]
        if isinstance(question, list)
        else question
    )
    return [*before, {"role": "user", "content": question}, {"role": "assistant", "content": answer}]


PICTURE_FIRST = (
    *("llava", "llamafactory", "trl_images", "images_without_placeholder", "image_by_path", "prompt_and_images"),
    *("messages_and_image", "embedded_images", "several_answers"),
)
FIRST_ROWS = {
    **dict.fromkeys(PICTURE_FIRST, exchange([DIGIT, PARITY], "even")),
    **dict.fromkeys(("openai_image_url", "data_url"), exchange([PARITY, DIGIT], "even")),
    **dict.fromkeys(("sharegpt", "conversations_with_roles"), exchange("hi", "hello")),
    **dict.fromkeys(("prompt_completion", "prompt_completion_chat"), exchange("1+2=", "3")),
    **dict.fromkeys(
        ("audio_and_text", "audio_and_answer"), exchange([SPEECH, "Transcribe this audio."], "six seven zero")
    ),
    "alpaca": exchange("Add\n\n1 2", "3"),
    "questions": exchange("1+2", "3"),
    "number_as_answer": exchange([DIGIT, "Digit?"], "0"),
    "image_and_text": exchange([DIGIT, "Describe this image."], "the digit 0"),
    "system_column": exchange("hi", "salut", {"role": "system", "content": "Speak French"}),
}


def examples(data, **flags):
    rows = open_rows(data, DataOptions.of(**flags))
    return [example for _, example in read_checked(rows, objective("gemma4").example_maker())]


def assert_trains_as(example, messages):
    (want,) = examples([{"messages": messages}])
    assert example.prompt.token_ids == want.prompt.token_ids
    np.testing.assert_array_equal(example.scored, want.scored)
    assert all(first.same_content(second) for first, second in zip(example.media, want.media, strict=True))


@pytest.mark.parametrize("name", FIRST_ROWS)
def test_a_form_trains_as_its_conversation(name):
    (file,) = FORMS.glob(f"{name}.*")
    assert_trains_as(examples(file)[0], FIRST_ROWS[name])


def preview(run, name, *flags, model=FIXTURES / "gemma4"):
    return run("preview", "--ckpt", model, "--data", FORMS / f"{name}.jsonl", *flags)


def test_preview_shows_rows_in_order_with_their_targets(run):
    rows = preview(run, "llava", "--json").json["rows"]
    assert [(row["targets"], row["images"], row["clips"]) for row in rows[:2]] == [
        (["even<turn|>"], 1, 0),
        (["odd<turn|>"], 1, 0),
    ]
    shown = preview(run, "unscored_turn", "--limit", 1)
    assert "BAD<turn|>\n" in shown.out and shown.out.split("\n", 1)[1].count("⟦") == 1 and "⟦GOOD<turn|>⟧" in shown.out


@pytest.mark.parametrize("name", ["tool_call_empty_content", "tool_call_without_content"])
def test_tools_are_declared_and_their_calls_scored_or_else_refused(run, copy_of, name):
    preview(run, name).assert_refused("cannot show tool_calls or tools", "--tokenizer")
    folder = copy_of("gemma4")
    (folder / "chat_template.jinja").write_text((FIXTURES / "templates/gemma4_like.jinja").read_text())
    row = preview(run, name, "--json", model=folder).json["rows"][0]
    assert "Weather in a city" in row["text"] and '"city": "Paris"' in row["targets"][0]
    assert "Weather in" not in "".join(row["targets"])


def test_an_ambiguous_row_and_a_preference_are_refused(run):
    preview(run, "text_beside_prompt").assert_refused(
        "plain `text`", "`prompt`", "--columns", "are text, prompt, answer"
    )
    as_text, as_chat = (
        preview(run, "text_beside_prompt", "--json", "--columns", each) for each in ("text=text", "ignore=text")
    )
    assert "<|turn>" not in as_text.json["rows"][0]["text"] and "<|turn>" in as_chat.json["rows"][0]["text"]
    preview(run, "preferences").assert_refused("--objective dpo")


ENCODED = base64.b64encode(SQUARE.read_bytes()).decode()


@pytest.mark.parametrize(
    "image",
    [
        SQUARE,
        SQUARE.read_bytes(),
        {"bytes": SQUARE.read_bytes()},
        ENCODED,
        f"data:image/png;base64,{ENCODED}",
        Image.open(SQUARE).copy(),
    ],
    ids=["path", "bytes", "feature", "base64", "data URL", "PIL"],
)
def test_a_picture_in_any_form(image):
    (example,) = examples([{"Question": "Hi", "ANSWER": "Yes", "Image": image}])
    assert_trains_as(example, exchange([{"type": "image", "url": str(SQUARE)}, "Hi"], "Yes"))


def test_columns_are_mapped_and_the_unused_are_named_once(capsys):
    rows = [{"ask": "Hi", "label": "Yes", "id": number} for number in range(3)]
    assert_trains_as(examples(rows, columns={"prompt": "ask", "answer": "label"})[0], exchange("Hi", "Yes"))
    assert capsys.readouterr().err == "the data: The column `id` is not used.\n"
    with pytest.raises(InputError, match=r"--columns prompt=NAME.*Its columns are ask, label, id"):
        examples(rows)
    with pytest.raises(InputError, match=r"no column `asked`\. Its columns are ask, label, id"):
        examples(rows, columns="prompt=asked")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"text": "Hi", "picture": SQUARE.name}, "`picture` holds a medium"),
        ({"prompt": "Hi", "answer": "Yes", "scan": SQUARE.read_bytes()}, "`scan` holds a medium"),
        ({"prompt": "Hi", "answer": "Yes", "image": SQUARE, "image2": "b.png"}, "`image2` holds a medium"),
        ({"text": "Hi", "media": {"path": "a.opus"}}, "`media` holds a medium"),
        ({"text": "Hi", "image_base64": ENCODED}, "`image_base64` holds a medium"),
        ({"messages": exchange("<image>\nHi", "Yes"), "image_id": 7}, "no medium for it"),
        ({"prompt": "Hi", "completion": "Bad", "label": False}, "marks its answer as a bad one"),
        ({"prompt": "Hi", "choices": '["1", "2"]', "answer": "1"}, "both the text of one choice"),
        ({"messages": exchange("Hi", "Yes"), "chat_template_kwargs": {"messages": []}}, "other arguments"),
        ({"messages": [{"role": "assistant", "tool_responses": ["R"]}]}, "each of `tool_responses`"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "kwargs": {"a": 1}}]}]}, "has `kwargs`"),
        ({"text": "Hi", "tools": [{"name": "f"}]}, "`tools` holds tools"),
        ({"messages": exchange("Hi", "Yes"), "response": "No"}, "`response` holds a reply"),
        ({"messages": exchange("Hi", "Yes"), "audio": "absent.wav"}, "absent.wav does not exist"),
        ({"messages": exchange("<image><image>", "Yes"), "images": [SQUARE]}, "2 placeholders for 1 image"),
        ({"prompt": "Hi", "answer": "Yes", "image": base64.b64encode(CLIP.read_bytes()).decode()}, "Cannot decode"),
    ],
)
def test_what_would_not_reach_the_model_is_a_short_error(values, message):
    with pytest.raises(InputError, match=message) as refused:
        examples([values])
    assert len(str(refused.value)) < 600


def test_bad_rows_stop_a_command_unless_they_are_to_be_skipped(run, tmp_path):
    good = {"prompt": "Hi", "answer": "Yes"}
    file = write_rows(tmp_path / "rows.jsonl", [good, {"prompt": "Hi"}, good | {"image": str(CLIP)}, good])
    for command in (("preview",), ("eval", "--task", "exact-match", "--max-new-tokens", 1)):
        flags = (*command, "--ckpt", FIXTURES / "gemma4", "--data", file, "--json")
        run(*flags).assert_refused("line 2", "--skip-bad-rows")
        done = run(*flags, "--skip-bad-rows")
        assert "Skipped" in done.err and "line 2" in done.err and "line 3" in done.err
        assert (len(done.json["rows"]) if "rows" in done.json else done.json["metrics"]["exact_match"]["samples"]) == 2


def test_eval_reads_the_pictures_of_every_form(run, tmp_path):
    rows = [json.loads(line) for line in (BUNDLED / "digits.jsonl").read_text().splitlines()[:4]]
    forms = [
        form
        for row in rows
        for image in [str(BUNDLED / row["image"])]
        for form in (
            {"messages": exchange(row["prompt"], row["answer"]), "image": image},
            {"question": row["prompt"], "images": [image], "answers": [row["answer"]]},
            {
                "image": image,
                "conversations": [
                    {"from": "human", "value": f"<image>\n{row['prompt']}"},
                    {"from": "gpt", "value": row["answer"]},
                ],
            },
        )
    ]
    file = write_rows(tmp_path / "rows.jsonl", forms)
    done = run(
        "eval", "--ckpt", "gemma4-nano", "--task", "exact-match", "--data", file, "--max-new-tokens", 4, "--json"
    )
    assert done.json["metrics"]["exact_match"]["value"] == 1


def test_empty_text_rows_are_counted_and_hold_nothing(run, tmp_path):
    texts = [{"text": "One two three."}]
    plain, gappy = (
        write_rows(tmp_path / name, rows) for name, rows in (("a.jsonl", texts), ("b.jsonl", [{"text": ""}, *texts]))
    )
    first, second = (
        run("eval", "--ckpt", FIXTURES / "llama", "--task", "perplexity", "--data", each, "--json")
        for each in (plain, gappy)
    )
    assert first.json["perplexity"] == second.json["perplexity"] and "1 of 2 rows: The `text` is empty" in second.err
    assert [example.scored.any() for example in examples(gappy)] == [False, True]


def test_an_answer_that_repeats_its_prompt_is_the_whole_conversation():
    row = {"prompt": "Hi", "chosen": exchange("Hi", "Yes"), "rejected": exchange("Hi", "No")}
    assert_trains_as(examples([row], columns="answer=chosen,ignore=rejected")[0], exchange("Hi", "Yes"))


PICTURE = [{"type": "image", "image": str(SQUARE)}, "Hi"]


@pytest.mark.parametrize(
    ("values", "columns", "messages"),
    [
        (
            {"messages": [{"role": "user", "content": "Hi", "image": SQUARE}, {"role": "gpt", "content": "Yes"}]},
            None,
            exchange(PICTURE, "Yes"),
        ),
        (
            {"images": [SQUARE], "texts": [{"user": "Hi", "assistant": "Yes", "source": "A"}]},
            None,
            exchange(PICTURE, "Yes"),
        ),
        (
            {"images": json.dumps([str(SQUARE)]), "question": "Hi", "answers": [{"answer": "Yes", "answer_id": 1}]},
            None,
            exchange(PICTURE, "Yes"),
        ),
        (
            {"image_1": SQUARE, "image_2": SQUARE, "prompt": "Hi", "answer": "Yes"},
            "image=image_1,image=image_2",
            exchange([PICTURE[0], *PICTURE], "Yes"),
        ),
        ({"image": SQUARE, "prompt": "Hi", "captions": ["Yes", "No"]}, None, exchange(PICTURE, "Yes")),
        ({"instruction": "Hi", "input": float("nan"), "output": np.int64(3)}, None, exchange("Hi", "3")),
        ({"prompt": "Hi", "output": {"text": "é", "label": 1}}, None, exchange("Hi", '{"text": "é", "label": 1}')),
        (
            {"question": "Hi", "context": "So", "answers": {"text": ["Yes"], "answer_start": [0]}},
            None,
            exchange("Hi\n\nSo", "Yes"),
        ),
        (
            {"question": "Hi", "choices": {"text": ["No", "Yes"], "label": ["1", "2"]}, "answerKey": "2"},
            None,
            exchange("Hi", "Yes"),
        ),
    ],
    ids=["in a turn", "cauldron", "VQA", "MMMU", "COCO", "pandas", "object", "SQuAD", "ARC"],
)
def test_the_layouts_of_well_known_data_sets(values, columns, messages):
    assert_trains_as(examples([values], columns=columns)[0], messages)


@pytest.mark.parametrize("answer", [{"from": "Zorg", "total": 3}, {"name": "Ada", "role": "engineer"}], ids=str)
def test_an_answer_whose_keys_are_a_messages_is_still_learnt_as_json(answer):
    (example,) = examples([{"prompt": "Extract", "answer": answer}])
    assert_trains_as(example, exchange("Extract", json.dumps(answer)))
