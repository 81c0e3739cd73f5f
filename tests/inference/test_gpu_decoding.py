"""The forms that the decoding step takes on a GPU, run on the CPU."""

import numpy as np
import pytest

from jaxmodels.inference.sampling import Sampling
from jaxmodels.inference.session import DecodeSession, RowRequest
from jaxmodels.inference.settings import GenerationSettings
from jaxmodels.inputs.prompt import Prompt
from jaxmodels.layers.execution import ExecutionOptions, executing
from tests.support import FAMILIES, error, tiny

IN_CI = ("gemma4", "qwen3_5")
MARKS = [pytest.mark.slow, pytest.mark.sweep]


@pytest.mark.parametrize("family", [pytest.param(each, marks=() if each in IN_CI else MARKS) for each in FAMILIES])
def test_a_lone_token_with_padding_beside_it_gives_the_same_reply(monkeypatch, family):
    """The replies wrap around the window of 8, and only the second has penalties."""
    ids = tuple(range(20, 26))

    def prefilled():
        session = DecodeSession(tiny(family).module, 1)
        session.prefill([Prompt(ids)], [len(ids) - 1])
        return session

    def reply(session):
        tokens = session.decode({0: RowRequest(ids[-1], 12, GenerationSettings(Sampling(1.0, top_k=40)))})[0]
        penalized = GenerationSettings(Sampling(repetition_penalty=1.5), logit_bias={30: 1.0})
        tokens += session.decode({0: RowRequest(tokens[-1].id, 12, penalized)})[0]
        return [token.id for token in tokens], np.array([token.logprob for token in tokens])

    expected_ids, expected_logprobs = reply(prefilled())
    session = prefilled()
    monkeypatch.setattr(ExecutionOptions, "platform", "cuda")
    with executing(ExecutionOptions.for_platform("gpu")):
        found_ids, found_logprobs = reply(session)
    assert found_ids == expected_ids
    assert error(found_logprobs, expected_logprobs) < 1e-5
