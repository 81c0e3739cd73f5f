import codecs
import csv
import json
import shutil

import datasets
import pytest

from jaxmodels import InputError
from jaxmodels.data.rows import media_files
from jaxmodels.data.rows.answers import answers_of
from jaxmodels.data.sources.opening import open_rows
from jaxmodels.data.sources.options import DataOptions
from tests.checkpoint.sources import stand_in_bucket, stand_in_hub
from tests.checkpoint.sources.stand_in_hub import COMMAND, call, environment
from tests.support import CLIP, SQUARE, write_rows

ROWS = [{"text": "a\u2028é"}, {"text": "b"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + "\r\n\r\n".join(["", *LINES, " "]).encode(),
        *(("\ufeff" + "\r\n".join(LINES)).encode(f"utf-{bits}-{order}") for bits in (16, 32) for order in ("le", "be")),
        json.dumps(ROWS, indent=2).encode(),
    ],
)
def test_rows_however_they_were_saved(tmp_path, content):
    (file := tmp_path / "rows.json").write_bytes(content)
    assert [row.values for row in open_rows(file)] == ROWS


@pytest.mark.parametrize(
    "content",
    [
        SQUARE.read_bytes(),
        CLIP.read_bytes(),
        b"\0\0\0\x20ftypisom",
        b"a\0\0\0b\0",
        "caf\xe9".encode("cp1252"),
        "abc".encode("utf-16")[:-1],
    ],
    ids=["png", "flac", "mp4", "nul", "cp1252", "cut utf-16"],
)
def test_what_is_not_text_is_refused(tmp_path, content):
    (file := tmp_path / "data.txt").write_bytes(content)
    with pytest.raises(InputError, match="as UTF-8"):
        open_rows(file)


QUESTIONS = [{"prompt": 'Ünï, "or" not?\nSay.', "answer": "007"}, {"prompt": "Two; three", "answer": "1.50"}]


def values(data, **flags):
    return [dict(row.values) for row in open_rows(data, DataOptions.of(**flags))]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_as_spreadsheets_save_it_keeps_its_text(tmp_path, delimiter, encoding):
    with (file := tmp_path / "rows.csv").open("w", encoding=encoding, newline="") as stream:
        rows = [["My questions"], [], ["prompt", "answer"], *(row.values() for row in QUESTIONS), ["", ""]]
        csv.writer(stream, delimiter=delimiter).writerows(rows)
    assert values(file) == QUESTIONS


def test_a_row_with_too_many_cells_is_refused(tmp_path):
    (file := tmp_path / "rows.csv").write_text("prompt,answer\nTwo, three?,four\n")
    with pytest.raises(InputError, match=r"line 2.*double quotes"):
        open_rows(file)


def test_several_files_and_a_glob(tmp_path):
    files = [write_rows(tmp_path / f"{number}.jsonl", [row]) for number, row in enumerate(QUESTIONS)]
    assert values(files) == values(tmp_path / "*.jsonl") == values([files[0], QUESTIONS[1:]]) == QUESTIONS


@pytest.fixture
def pictures():
    """A data set whose pictures are embedded, and whose labels are class numbers."""
    features = datasets.Features(image=datasets.Image(), answer=datasets.ClassLabel(names=["no", "yes"]))
    return datasets.Dataset.from_dict(
        {"image": [{"bytes": SQUARE.read_bytes(), "path": None}], "answer": [1]}, features
    )


def assert_is_the_picture(data, **flags):
    (row,) = open_rows(data, DataOptions.of(**flags))
    image = row.medium("image")
    assert (image if isinstance(image, bytes) else image.read_bytes(), answers_of(row)) == (
        SQUARE.read_bytes(),
        ["yes"],
    )


def test_what_datasets_writes(tmp_path, pictures):
    pictures.to_parquet(tmp_path / "rows.parquet")
    datasets.DatasetDict(train=pictures, test=pictures.select([0, 0])).save_to_disk(tmp_path / "saved")
    for data in (pictures, tmp_path / "rows.parquet", tmp_path / "saved", tmp_path / "saved/train/*.arrow"):
        assert_is_the_picture(data)
    assert len(values(tmp_path / "saved", split="test")) == 2
    with pytest.raises(InputError, match="has the splits train, test"):
        values(tmp_path / "saved", split="dev")
    with pytest.raises(InputError, match="has no splits"):
        values(tmp_path / "rows.parquet", split="test")


def test_a_folder_with_a_metadata_file(tmp_path):
    for split, medium in (("train", SQUARE), ("test", CLIP)):
        (tmp_path / split).mkdir()
        shutil.copy(medium, tmp_path / split)
        (tmp_path / split / "metadata.csv").write_text(f"file_name,answer\n{medium.name},yes\n")
    assert_is_the_picture(tmp_path)
    assert_is_the_picture(tmp_path / "train")
    assert values(tmp_path, split="test") == [{"audio": CLIP.name, "answer": "yes"}]


def test_a_bucket(monkeypatch, tmp_path, pictures):
    pictures.to_parquet(tmp_path / "rows.parquet")
    with stand_in_bucket.serving(monkeypatch) as bucket:
        bucket.objects |= {
            "set/train-0.parquet": (tmp_path / "rows.parquet").read_bytes(),
            "folder/metadata.jsonl": b'{"file_name": "a.png", "answer": "yes"}',
            "folder/a.png": SQUARE.read_bytes(),
        }
        for name in ("set/train-0.parquet", "set/*.parquet", "set", "folder"):
            assert_is_the_picture(f"bucket://b/{name}")
        before = media_files.stamps(["bucket://b/folder/a.png"])
        bucket.objects["folder/a.png"] += b"more"
        assert media_files.stamps(["bucket://b/folder/a.png"]) != before


@pytest.mark.slow
def test_a_hub_data_set_with_its_subset_and_split(tmp_path, pictures):
    files = {"digits": {"train": 1, "test": 2}, "other": {"train": 3}}
    configs = []
    for subset, splits in files.items():
        for split, count in splits.items():
            pictures.select([0] * count).to_parquet(tmp_path / f"hub/{subset}/{split}-0.parquet")
        configs.append(
            {"config_name": subset, "data_files": [{"split": each, "path": f"{subset}/{each}-*"} for each in splits]}
        )
    (tmp_path / "hub/README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    command = [*COMMAND, "preview", "--ckpt", "gemma4-nano", "--data", "owner/set", "--json"]
    with stand_in_hub.serving(tmp_path / "hub") as hub:
        done = call([*command, "--subset", "digits", "--split", "test"], environment(hub, tmp_path))
        assert done.returncode == 0, done.stderr
        assert [(row["images"], row["targets"]) for row in json.loads(done.stdout)["rows"]] == [(1, ["yes<turn|>"])] * 2
        assert not [path for method, path, _ in hub.requests if method == "GET" and "train-0.parquet" in path]
        refused = call(command, environment(hub, tmp_path))
        assert refused.returncode == 2 and all(word in refused.stderr for word in ("--subset", "digits", "other"))


def test_a_space_after_a_comma_is_text_unless_the_header_has_one_too(tmp_path):
    for header, answer in (("prompt,answer", " b"), ("prompt, answer", "b")):
        (file := tmp_path / "rows.csv").write_text(f"{header}\na, b\n")
        assert values(file) == [{"prompt": "a", "answer": answer}]


def test_a_local_file_is_read_without_the_network(tmp_path, monkeypatch, pictures):
    asked = []
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("datasets.load.get_session", lambda: asked.append("a session"))
    pictures.to_parquet(tmp_path / "rows.parquet")
    assert_is_the_picture(tmp_path / "rows.parquet")
    assert asked == []


def test_a_folders_files_are_read_as_they_are_alone_and_the_unread_are_named(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("prompt,answer\nNA,007\n")
    write_rows(tmp_path / "b.jsonl", QUESTIONS)
    assert values(tmp_path) == [{"prompt": "NA", "answer": "007"}, *QUESTIONS]
    for name, row in zip(("train-0.jsonl", "test.jsonl"), QUESTIONS, strict=True):
        write_rows(tmp_path / name, [row])
    shutil.copy(SQUARE, tmp_path)
    assert (values(tmp_path), values(tmp_path, split="test")) == (QUESTIONS[:1], QUESTIONS[1:])
    assert "not read: a.csv, b.jsonl." in capsys.readouterr().err


def test_the_splits_of_a_folder_of_pictures_stay_apart(tmp_path):
    for split in ("train", "test"):
        (tmp_path / split / "cat").mkdir(parents=True)
        shutil.copy(SQUARE, tmp_path / split / "cat" / f"{split}.png")
    assert values(tmp_path) == [{"image": "cat/train.png", "label": "cat"}]


def test_quotes_are_text_in_a_file_of_tabs_that_leaves_one_open(tmp_path):
    sentences = ['"Hello," he said.', '"Open', "plain", 'closed"']
    (file := tmp_path / "rows.tsv").write_text("".join(f"a\t{each}\n" for each in ("sentence", *sentences)))
    assert [row["sentence"] for row in values(file)] == sentences


def test_a_class_label_is_an_index_among_choices():
    features = datasets.Features(
        choices=datasets.List(datasets.Value("string")), answer=datasets.ClassLabel(names=[*"AB"])
    )
    (row,) = open_rows(datasets.Dataset.from_dict({"choices": [["B", "A"]], "answer": [0]}, features))
    assert answers_of(row) == ["B"]


def test_what_cannot_be_read_is_refused_with_its_cure(tmp_path, pictures):
    with pytest.raises(InputError, match="with `map`"):
        open_rows(pictures.with_transform(dict))
    (tmp_path / "rows.jsonl.gz").write_bytes(b"\x1f\x8b\0")
    for data in (tmp_path, tmp_path / "rows.jsonl.gz"):
        with pytest.raises(InputError, match="Unpack it"):
            open_rows(data)
