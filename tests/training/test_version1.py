"""A run of version 1 keeps the batches that it began with, faults included. tests/compatibility has whole runs."""

from jaxmodels.data.examples.preview import Preview
from jaxmodels.data.sources.options import DataOptions
from jaxmodels.training import version1
from tests.support import SQUARE, write_rows
from tests.training.rig import objective


def test_rows_are_read_as_they_were(tmp_path):
    turns = [{"role": "user", "content": "a<turn|>"}, {"role": "assistant", "content": "b", "weight": 0}]
    rows = [{"text": "Hi", "prompt": "p", "answer": "a"}, {"messages": turns, "image": SQUARE, "system": "Be brief"}]
    made, file = objective("gemma4"), write_rows(tmp_path / "rows.jsonl", rows)
    dataset = version1.batch_source(made, ["unread.jsonl", file], DataOptions(), 0, pack=True).dataset
    text, chat = (Preview("", dataset.example(row), made.checkpoint.tokenizer).as_json() for row in range(2))
    assert (text["text"], chat["targets"], chat["images"]) == ("<bos>Hi", ["b<turn|>"], 0)
    assert chat["text"] == "<bos><|turn>user\na<turn|><turn|>\n<|turn>model\nb<turn|>\n"
    assert dataset.example(1).prompt.token_ids.count(made.checkpoint.tokenizer.token_id("<turn|>")) == 3
