"""Which files of a folder are read."""

import shutil

import pytest

from jaxmodels import InputError
from jaxmodels.data.rows.columns import Columns
from jaxmodels.data.sources.opening import open_rows
from jaxmodels.data.sources.options import DataOptions
from tests.support import SQUARE, write_rows


def folder_with(root, *names):
    """Each file has one row, whose text is the file's name."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".txt"):
            (root / name).write_text(name)
        elif name.endswith(".png"):
            shutil.copy(SQUARE, root / name)
        else:
            write_rows(root / name, [{"text": name}])
    return root


def read(source, **options):
    return [row.values.get("text") or row.values["image"] for row in open_rows(source, DataOptions(**options))]


@pytest.mark.parametrize(
    ("training", "others"),
    [
        (["training_data_train.jsonl"], ["training_data_test.jsonl", "training_data_val.jsonl"]),
        (["train_test_split/train.jsonl"], ["train_test_split/test.jsonl"]),
        (["math/train.jsonl", "unit_test/train.jsonl", "web_dev/train.jsonl"], []),
        (["train/a.jsonl", "train/b.jsonl"], ["test/a.jsonl"]),
        (["train/train.jsonl"], ["train/val.jsonl"]),
        (["qaTrain.jsonl"], ["qaEval.jsonl", "qa_held_out.jsonl"]),
        (["train-00000-of-00002.jsonl", "train-00001-of-00002.jsonl"], ["testset.jsonl"]),
        (["a.jsonl", "b.txt", "c.ndjson"], ["README.txt"]),
        (["gsm8ktrain.jsonl"], ["gsm8ktest.jsonl"]),
        (["trn.jsonl"], ["tst.jsonl", "testmini.jsonl"]),
        (["train.jsonl"], ["train_log.txt"]),
        (["constraints.jsonl", "latest.jsonl"], []),
    ],
)
def test_the_training_split_is_all_its_files_and_no_others(tmp_path, training, others):
    assert read(folder_with(tmp_path / "data", *training, *others)) == training


def test_a_glob_keeps_to_a_split_too(tmp_path):
    folder = folder_with(tmp_path / "data", "qa_train.jsonl", "qa_test.jsonl")
    assert read(f"{folder}/*.jsonl") == ["qa_train.jsonl"]
    assert read(f"{folder}/*.jsonl", split="test") == ["qa_test.jsonl"]
    with pytest.raises(InputError, match="not clear what to read"):
        read(f"{folder_with(tmp_path / 'unclear', 'data.jsonl', 'validation.jsonl')}/*.jsonl")


def test_a_column_of_splits_is_followed(tmp_path):
    (file := tmp_path / "rows.csv").write_text("text,split\na,train\nb,test\nc,Train\n")
    assert (read(file), read(tmp_path), read(file, split="test")) == (["a", "c"], ["a", "c"], ["b"])
    assert read(file, columns=Columns.parse("ignore=split")) == ["a", "b", "c"]
    file.write_text("text,split\na,train\nb,\nc,test\n")
    with pytest.raises(InputError, match=r"line 3.*names no split"):
        read(file)


def test_pictures_keep_to_their_split_and_a_class_may_be_called_train(tmp_path):
    splits = folder_with(tmp_path / "splits", "images/train/a.png", "images/val/b.png")
    assert read(splits) == ["images/train/a.png"]
    assert read(folder_with(tmp_path / "classes", "car/a.png", "train/b.png")) == ["car/a.png", "train/b.png"]


@pytest.mark.parametrize(
    ("names", "phrase"),
    [
        (["test/train.jsonl", "train/train.jsonl"], "names the splits test and train"),
        (["train_test.jsonl", "other.jsonl"], "names the splits test and train"),
        (["unit_test.jsonl", "maths.jsonl"], "not clear what to read"),
        (["data.jsonl", "tests.jsonl"], "not clear what to read"),
        (["train.json", "train.jsonl"], "same rows in two formats"),
        (["test.jsonl"], "give --split test"),
    ],
)
def test_a_folder_that_can_be_read_in_two_ways_is_refused(tmp_path, names, phrase):
    with pytest.raises(InputError, match=phrase):
        read(folder_with(tmp_path / "data", *names))


def test_a_file_that_is_left_out_is_named(tmp_path, capsys):
    assert read(folder_with(tmp_path / "data", "train.jsonl", "extra.jsonl", "notes.docx")) == ["train.jsonl"]
    assert "not read: extra.jsonl, notes.docx" in capsys.readouterr().err
