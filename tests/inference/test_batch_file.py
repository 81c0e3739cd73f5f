import json
import shutil

import pytest

from jaxmodels.inference.batch_file import BatchFile
from tests.support import FIXTURES, SQUARE, WIDE, edit_json, tiny, write_rows

ROWS = [{"id": f"q{number}", "prompt": "Why? " * (number + 1)} for number in range(7)]
OPTIONS = {"max_new_tokens": 30, "temperature": 1, "stop": "e"}


@pytest.fixture
def generate(run, tmp_path):
    write_rows(tmp_path / "rows.jsonl", ROWS)
    paths = ("--data", tmp_path / "rows.jsonl", "--out", tmp_path / "out.jsonl")
    flags = ("--dtype", "float32", "--max-new-tokens", 30, "--temperature", 1, "--stop", "e", "--batch-size", 3)
    return lambda *more: run("generate", "--ckpt", FIXTURES / "llama", *paths, *flags, "--json", *more)


def lines(folder):
    return [json.loads(line) for line in (folder / "out.jsonl").read_text().splitlines()]


def test_a_killed_command_resumes_and_ends_with_the_replies_in_order(generate, tmp_path, monkeypatch):
    line, on_disk = BatchFile._line, []

    def interrupted(self, *arguments):
        on_disk.append(len(lines(tmp_path)))
        if len(on_disk) == 5:
            raise KeyboardInterrupt
        return line(self, *arguments)

    monkeypatch.setattr(BatchFile, "_line", interrupted)
    assert generate().status == 1
    assert on_disk == [0, 1, 2, 3, 4]
    assert [each["index"] for each in lines(tmp_path)] != [0, 1, 2, 3]
    monkeypatch.undo()
    with (tmp_path / "out.jsonl").open("a") as file:
        file.write('{"index": 6, "ro')
    counts = {"rows": 7, "new": 3, "skipped_rows": 0}
    assert counts.items() <= (result := generate().json).items()
    assert result["cut_replies"] == sum(each["finish_reason"] != "stop" for each in lines(tmp_path))
    expected = tiny("llama").generate_batch([row["prompt"] for row in ROWS], **OPTIONS)
    assert [(each["input"], each["text"], each["token_ids"]) for each in lines(tmp_path)] == [
        (row, reply.text, reply.token_ids) for row, reply in zip(ROWS, expected, strict=True)
    ]
    assert generate().json["new"] == 0
    write_rows(tmp_path / "rows.jsonl", [*ROWS, {"text": "Once upon"}])
    assert generate().json["new"] == 1
    assert lines(tmp_path)[-1]["prompt_token_ids"] == tiny("llama").tokenizer.encode("Once upon")


def test_another_commands_file_is_left_as_it_is(generate, tmp_path):
    assert generate("--limit", 3).json["rows"] == 3
    before = (out := tmp_path / "out.jsonl").read_bytes()
    generate("--seed", 1).assert_refused(out, "another --out")
    write_rows(tmp_path / "rows.jsonl", ROWS[1:])
    generate().assert_refused(out, "another --out")
    assert out.read_bytes() == before
    out.write_text("My notes")
    generate().assert_refused(out, "another --out")
    assert out.read_text() == "My notes"
    out.write_text('{"index": 7, "mine": true}')
    generate().assert_refused(out, "another --out")
    generate("--out", tmp_path / "rows.jsonl").assert_refused("another --out")


def test_replies_are_not_kept_after_a_picture_or_the_models_settings_changed(generate, copy_of, tmp_path):
    model, picture = copy_of("qwen3_5"), shutil.copy(SQUARE, tmp_path / "a.png")
    write_rows(tmp_path / "rows.jsonl", [{"prompt": "What?", "image": "a.png"}])
    command = ("--ckpt", model, "--max-new-tokens", 1)
    assert generate(*command).json["new"] == 1
    shutil.copy(WIDE, picture)
    generate(*command).assert_refused("their media", "another --out")
    shutil.copy(SQUARE, picture)
    assert generate(*command).json["new"] == 0
    edit_json(model / "generation_config.json", lambda settings: settings.update(repetition_penalty=2))
    generate(*command).assert_refused("another --out")


def test_a_row_that_the_model_cannot_take_stops_the_command_or_is_counted(generate, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [ROWS[0], {"prompt": "What?", "image": SQUARE}, ROWS[1]])
    generate().assert_refused("line 2", "--skip-bad-rows")
    outcome = generate("--skip-bad-rows")
    assert "Skipped 1 of 3" in outcome.err
    assert [each["index"] for each in lines(tmp_path)] == [0, 2]


def test_flags_that_do_not_go_together_are_refused(generate, run):
    generate("--prompt", "Hi").assert_refused("either --prompt")
    generate("--image", SQUARE).assert_refused("in the row")
    run("generate", "--ckpt", FIXTURES / "llama").assert_refused("either --prompt")
    run("generate", "--ckpt", FIXTURES / "llama", "--prompt", "Hi", "--out", "x").assert_refused("--out goes with")
