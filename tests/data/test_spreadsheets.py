"""CSV files give what the same rows give as JSON Lines."""

import csv
import json

import numpy as np
import pytest

from jaxmodels.data.examples.palette import Palette
from jaxmodels.data.rows.answers import answers_of
from jaxmodels.data.sources.opening import open_rows
from tests.support import FIXTURES, write_rows

QUESTION = [{"role": "user", "content": "Hi"}]
GOOD, BAD = ([{"role": "assistant", "content": text}] for text in ("Hello", "Go"))


def write_csv(file, rows, spell=json.dumps):
    with file.open("w", newline="") as stream:
        writer = csv.DictWriter(stream, list(rows[0]))
        writer.writeheader()
        writer.writerows(
            {key: each if isinstance(each, str) else spell(each) for key, each in row.items()} for row in rows
        )
    return file


def as_an_array(items):
    """pandas writes this for a list that it has read from Parquet."""
    return str(np.array(items, object))


@pytest.fixture
def preview(run):
    return lambda data, *flags: run("preview", "--ckpt", FIXTURES / "llama", "--data", data, "--json", *flags)


@pytest.mark.parametrize("spell", [json.dumps, repr, as_an_array])
@pytest.mark.parametrize(
    ("row", "objective"),
    [
        ({"prompt": QUESTION, "completion": GOOD}, "sft"),
        ({"messages": QUESTION + GOOD}, "sft"),
        ({"prompt": QUESTION, "chosen": GOOD, "rejected": BAD}, "dpo"),
    ],
)
def test_lists_of_messages(preview, tmp_path, row, objective, spell):
    files = write_csv(tmp_path / "rows.csv", [row], spell), write_rows(tmp_path / "rows.jsonl", [row])
    got, want = ([each["text"] for each in preview(file, "--objective", objective).json["rows"]] for file in files)
    assert got == want


def test_a_list_of_answers_is_several_and_a_completion_that_is_json_stays_text(preview, tmp_path):
    for spell in (json.dumps, repr, as_an_array):
        (row,) = open_rows(write_csv(tmp_path / "a.csv", [{"prompt": "Which?", "answers": ["0", "it's 0"]}], spell))
        assert answers_of(row) == ["0", "it's 0"]
    (row,) = open_rows(write_csv(tmp_path / "b.csv", [{"prompt": "List?", "completion": ["0", "zero"]}]))
    assert answers_of(row) == ['["0", "zero"]']
    unclear = write_csv(tmp_path / "c.csv", [{"prompt": "Which?", "answer": ["0", "zero"]}])
    preview(unclear).assert_refused("several answers or one")


def test_a_line_inside_a_cell_is_never_the_header(tmp_path):
    rows = [
        {"prompt": "first", "answer": "one"},
        {"prompt": "Table?", "answer": "Here:\ninstruction,input,output\na,1,3"},
    ]
    assert [row.values for row in open_rows(write_csv(tmp_path / "rows.csv", rows))] == rows


@pytest.mark.parametrize("false", ["False", "FALSE", "0"])
def test_a_label_of_false_is_refused(preview, tmp_path, false):
    rows = [
        {"prompt": "a", "completion": "bad", "label": false},
        {"prompt": "b", "completion": "good", "label": "True"},
    ]
    preview(write_csv(tmp_path / "rows.csv", rows)).assert_refused("line 2", "marks its answer as a bad one")


def test_a_table_may_stand_in_a_markdown_block(tmp_path):
    (file := tmp_path / "rows.csv").write_text("```csv\nprompt,answer\na,b\n```\n")
    assert [row.values for row in open_rows(file)] == [{"prompt": "a", "answer": "b"}]


def test_a_row_of_totals_is_no_class(tmp_path):
    (file := tmp_path / "palette.csv").write_text("name,r,g,b\nsky,0,0,200\ngrass,0,50,0\nTotal,0,50,200\n")
    assert Palette.read(file).numbered(["sky", "grass"]) == (("#0000c8", 0), ("#003200", 1))


def test_the_work_on_a_header_grows_with_its_width_and_no_faster(tmp_path, monkeypatch):
    from jaxmodels.data.rows import columns

    calls, folded = [], columns._folded
    monkeypatch.setattr(columns, "_folded", lambda name: calls.append(None) or folded(name))
    row = {"text": "a"} | {f"c{number}": "1" for number in range(2000)}
    assert len(open_rows(write_csv(tmp_path / "wide.csv", [row]))) == 1
    assert len(calls) < 3 * len(row)


def test_a_data_set_with_a_card_keeps_its_cells_as_text(tmp_path):
    (tmp_path / "README.md").write_text("---\nconfigs:\n- config_name: default\n  data_files: rows.csv\n---\n")
    rows = [{"prompt": "Agent?", "answer": "007"}, {"prompt": "NA", "answer": "1.50"}]
    write_csv(tmp_path / "rows.csv", rows)
    assert [row.values for row in open_rows(tmp_path)] == rows
