"""What OpenAI's helpers, LangChain and lm-evaluation-harness send."""

import json

import jax
import numpy as np
import openai
import pytest

from jaxmodels.inference import passes
from jaxmodels.inference.compilation import FlatModule
from jaxmodels.inference.session import DecodeSession
from jaxmodels.inputs.prompt import Prompt
from tests.inference.structured.tides import Tide, calling_llama
from tests.support import FIXTURES, TEXT_PROMPT, needs_references, run_reference, tiny

QUESTION = [{"role": "user", "content": TEXT_PROMPT}]
HELLO = {"model": "tiny", "messages": QUESTION}


def test_parse_and_stream_give_the_class_and_their_message_goes_back(serve):
    completions = serve(tiny("llama")).client.chat.completions
    message = completions.parse(**HELLO, response_format=Tide).choices[0].message
    assert message.parsed == tiny("llama").generate(TEXT_PROMPT, schema=Tide).parsed
    with completions.stream(**HELLO, response_format=Tide) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == message.parsed
    for sent_back in (message, message.model_dump(warnings=False) | {"annotations": []}):
        assert completions.create(model="tiny", messages=[*QUESTION, sent_back, *QUESTION], max_tokens=1).choices
    with pytest.raises(openai.LengthFinishReasonError):
        completions.parse(**HELLO, response_format=Tide, max_tokens=5)
    in_json_mode = completions.create(**HELLO, response_format={"type": "json_object"}, max_tokens=4)
    assert in_json_mode.choices[0].message.content.lstrip().startswith("{")


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "Tide"}}])
def test_parse_and_stream_give_a_calls_arguments_and_it_goes_back(serve, tool_choice):
    completions = serve(calling_llama()).client.chat.completions
    request = HELLO | {"tools": [openai.pydantic_function_tool(Tide)], "parallel_tool_calls": False}
    with completions.stream(**request, tool_choice=tool_choice) as stream:
        streamed = stream.get_final_completion()
    for (choice,) in (completions.parse(**request, tool_choice=tool_choice).choices, streamed.choices):
        (call,) = choice.message.tool_calls
        assert (type(call.function.parsed_arguments), choice.finish_reason) == (Tide, "tool_calls")
        messages = [*QUESTION, choice.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "12"}]
        assert completions.create(**request | {"messages": messages}, max_tokens=1).choices
    (cut,) = completions.create(**request, tool_choice=tool_choice, max_tokens=40).choices
    assert (cut.message.tool_calls, cut.finish_reason) == (None, "length")


def test_fields_that_cannot_change_a_reply_are_accepted(serve):
    create = serve(tiny("llama")).client.chat.completions.create
    habits = {"service_tier": "auto", "prompt_cache_key": "a", "safety_identifier": "b", "store": True}
    (choice,) = create(**HELLO, **habits, temperature=2, top_p=0, max_tokens=8).choices
    assert choice.message.content == tiny("llama").generate(TEXT_PROMPT, max_new_tokens=8).text


def test_a_final_message_is_continued_after_a_late_system_message(serve):
    messages = [*QUESTION, {"role": "system", "content": "Be brief."}, {"role": "assistant", "content": "In"}]
    extra_body = {"continue_final_message": True, "add_generation_prompt": False}
    create = serve(calling_llama()).client.chat.completions.create
    (choice,) = create(model="tiny", messages=messages, max_tokens=8, extra_body=extra_body).choices
    expected = calling_llama().generate(messages, continue_final_message=True, max_new_tokens=8)
    assert choice.message.content == expected.text


@pytest.mark.filterwarnings("ignore:deprecated")
def test_echo_gives_the_prompt_with_its_logprobs(serve):
    model = tiny("llama")
    create = serve(model).client.completions.create
    reply = model.generate(TEXT_PROMPT * 2, raw=True, max_new_tokens=4)
    token_ids = reply.prompt_token_ids + reply.token_ids
    (scores,) = model._runner.session(1).score([Prompt(tuple(token_ids))])
    request = {"model": "tiny", "echo": True, "logprobs": 2}
    choices = create(**request, prompt=[TEXT_PROMPT * 2, "Hi"], n=2, max_tokens=4).choices
    assert [choice.text[:2] for choice in choices] == ["Wh", "Wh", "Hi", "Hi"]
    assert choices[1].text == TEXT_PROMPT * 2 + reply.text
    only_scored = create(**request, prompt=token_ids, max_tokens=0)
    assert only_scored.usage.completion_tokens == 0
    for choice in (*choices[:2], *only_scored.choices):
        first, *logprobs = choice.logprobs.token_logprobs
        tops = choice.logprobs.top_logprobs[1:]
        assert (first, len(choice.logprobs.tokens)) == (None, len(token_ids))
        np.testing.assert_allclose(logprobs, scores.logprobs, atol=1e-5)
        is_likeliest = [logprob == max(top.values()) for logprob, top in zip(logprobs, tops, strict=True)]
        assert is_likeliest[:-4] == list(scores.greedy[:-4])
    assert is_likeliest[-4:] == [True] * 4

    for prompt, max_tokens, whole in ((TEXT_PROMPT * 2, 4, choices[0]), (token_ids, 0, only_scored.choices[0])):
        chunks = [chunk.choices[0] for chunk in create(**request, prompt=prompt, max_tokens=max_tokens, stream=True)]
        assert "".join(chunk.text for chunk in chunks) == whole.text
        assert [token for chunk in chunks for token in chunk.logprobs.tokens] == whole.logprobs.tokens
    assert create(model="tiny", prompt=[5], echo=True, logprobs=0, max_tokens=0).choices[0].logprobs.tokens


def test_ranking_a_prompt_lowers_for_accelerators():
    module = tiny("llama").module
    arguments = FlatModule.of(module), module.empty_cache(1, 256), DecodeSession(module, 1)._empty_chunk(32), None
    lowered = jax.jit(passes.rank.jitted.__wrapped__).trace(*arguments).lower(lowering_platforms=("tpu", "cuda"))
    assert lowered.out_info[0].top_tokens.shape == (1, 32, passes.MAX_TOP_LOGPROBS)


@needs_references
def test_langchain_and_the_harness_work_unchanged(serve, tmp_path):
    model = calling_llama()
    url = str(serve(model).client.base_url)
    context = model.tokenizer.encode(TEXT_PROMPT)
    greedy = model.generate(TEXT_PROMPT, raw=True, max_new_tokens=3)
    continuations = [greedy.token_ids, [70, 71]]
    job = {
        "url": url,
        "schema": Tide.model_json_schema(),
        # The model's weights are random, so in JSON mode only a bias closes its object.
        "closing_token": model.tokenizer.token_id("}"),
        "tokenizer": FIXTURES / "llama",
        "text": TEXT_PROMPT,
        "context": context,
        "continuations": continuations,
        "out": tmp_path / "results.json",
    }
    run_reference("clients.py", job)
    results = json.loads(job["out"].read_text())
    for method in ("json_schema", "function_calling"):
        Tide.model_validate(results[method])
    assert results["json_mode"] == {}

    prompts = [Prompt((*context, *continuation)) for continuation in continuations]
    scores = [row.logprobs[len(context) - 1 :].sum() for row in model._runner.session(2).score(prompts)]
    assert results["loglikelihoods"] == [
        [pytest.approx(scores[0], abs=1e-4), True],
        [pytest.approx(scores[1], abs=1e-4), False],
    ]
    assert results["generated"] == [greedy.text]
