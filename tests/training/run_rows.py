"""Opens a run's data without its model's weights, and reads back which rows the batches hold."""

import re

import numpy as np

from jaxmodels.training.run_data import RunData
from jaxmodels.training.run_folder.folder import RunFolder
from tests.support import FIXTURES
from tests.training.rig import chat, objective

LLAMA = FIXTURES / "llama"
USUAL = {"dtype": "float32", "mesh": "data=1", "batch_size": 2, "lora_rank": 2, "sequence_length": 64}
_MARK = re.compile(r"#([a-z]\d+)#")


def texts(letter, count):
    """Each row has a mark of its own, and the sources' rows differ in length."""
    return [{"text": f"#{letter}{number}#" + "!" * (number % 5 + 9 * (letter == "b"))} for number in range(count)]


def chats(letter, count):
    return [chat(f"#{letter}{number}#", "Yes.") for number in range(count)]


def run_data(folder, family="llama", **settings):
    usual = {"batch_size": 2, "sequence_length": 64} if family in ("llama", "gemma4") else {}
    goal = objective(family, **usual | settings)
    run_folder = RunFolder(str(folder / "run"), goal.checkpoint)
    run_folder.as_it_began(goal.config)
    return RunData(goal, run_folder)


def batch_of(data, step, local=None):
    return data.batches.batch([2 * step, 2 * step + 1], local)


def marks_of(data, steps):
    """Lists the rows of these steps, in the order of their tokens."""
    tokenizer = data._objective.checkpoint.tokenizer
    marks = []
    for step in steps:
        batch = batch_of(data, step)
        if hasattr(batch, "questions"):
            sequences = [question.prompt.token_ids for question in batch.questions[:1]]
        else:
            sequences = np.reshape(batch.tokens, (2, -1, batch.tokens.shape[-1]))[:, 0].tolist()
        marks += [mark for ids in sequences for mark in _MARK.findall(tokenizer.decode(list(ids)))]
    return marks


def worst_stretch(marks, letter, share):
    """Returns by how many rows a source is off its share, in the worst stretch of 100."""
    counts = np.convolve([mark[0] == letter for mark in marks], np.ones(100), "valid")
    assert len(marks) > 150
    return np.abs(counts - 100 * share).max()
