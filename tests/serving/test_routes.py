"""The routes, through the official client."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import jaxmodels
from jaxmodels.evaluation.suite import BUNDLED
from tests.inference.scripted import CALLED, GEMMA_CALL, QWEN_CALL, TOOLS, marked_model, script
from tests.support import TEXT_PROMPT, tiny

HELLO = {"model": "tiny", "messages": [{"role": "user", "content": TEXT_PROMPT}]}


def in_base64(file):
    return base64.b64encode(file.read_bytes()).decode()


def test_the_model_is_listed(serve):
    client = serve(tiny("llama")).client
    assert [each.id for each in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]
    with pytest.raises(openai.NotFoundError, match="Give 'tiny'"):
        client.chat.completions.create(**HELLO | {"model": "gpt-4o"})


def test_a_chat_completion_equals_generate_whole_and_streamed(serve):
    client, options = serve(tiny("llama")).client, {"temperature": 0.9, "top_p": 0.9, "presence_penalty": 1, "seed": 3}
    expected = tiny("llama").generate(TEXT_PROMPT, max_new_tokens=12, min_p=0.05, **options)
    options |= {"max_completion_tokens": 12, "logprobs": True, "top_logprobs": 3, "extra_body": {"min_p": 0.05}}
    whole = client.chat.completions.create(**HELLO, **options)
    (choice,) = ChatCompletion.model_validate(whole.to_dict()).choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, "length")
    assert [each.logprob for each in choice.logprobs.content] == pytest.approx(expected.logprobs, abs=1e-5)
    for each in choice.logprobs.content:
        first, second, third = (top.logprob for top in each.top_logprobs)
        assert first >= second >= third and first >= each.logprob - 1e-5
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(expected.prompt_token_ids), 12)

    stream = client.chat.completions.create(**HELLO, **options, stream=True, stream_options={"include_usage": True})
    *chunks, last = (ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in stream)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert [each for chunk in chunks for each in chunk.choices[0].logprobs.content] == choice.logprobs.content
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 11 + ["length"]
    assert last.choices == []
    assert last.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1
    counts = {"prompt_tokens", "completion_tokens", "total_tokens"}
    assert last.usage.model_dump(include=counts) == whole.usage.model_dump(include=counts)


def test_choices_differ_and_so_do_requests_without_a_seed(serve):
    client = serve(tiny("llama")).client
    first, second = (client.chat.completions.create(**HELLO, n=5, temperature=1, max_tokens=8) for _ in range(2))
    assert [choice.index for choice in first.choices] == [0, 1, 2, 3, 4]
    assert len({choice.message.content for each in (first, second) for choice in each.choices}) > 7


def test_completions_take_texts_and_token_ids(serve):
    model = tiny("llama")
    client, expected = serve(model).client, model.generate(TEXT_PROMPT, raw=True, max_new_tokens=16)
    for prompt in (TEXT_PROMPT, expected.prompt_token_ids, [expected.prompt_token_ids, [5]], [TEXT_PROMPT, "Hi"]):
        choice = client.completions.create(model="tiny", prompt=prompt, logprobs=2).choices[0]
        assert choice.text == expected.text
        assert choice.logprobs.token_logprobs == pytest.approx(expected.logprobs, abs=1e-5)
    chunks = client.completions.create(model="tiny", prompt=TEXT_PROMPT, stream=True, stop=expected.text[5:7])
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected.text.split(expected.text[5:7])[0]
    forced = client.completions.create(model="tiny", prompt="Hi", max_tokens=2, logit_bias={"70": 100})
    assert forced.choices[0].text == model.tokenizer.decode([70, 70])


def test_64_concurrent_requests_give_what_each_gives_alone(serve):
    client = serve(tiny("llama"), slots=8).client

    def answer(number):
        messages = [{"role": "user", "content": f"Why {number}? " * (1 + number % 4)}]
        options = {"temperature": number % 3 / 2, "seed": number, "max_tokens": 3 + number % 17, "logprobs": True}
        (choice,) = client.chat.completions.create(model="tiny", messages=messages, **options).choices
        return choice.message.content, [each.logprob for each in choice.logprobs.content]

    with ThreadPoolExecutor(64) as pool:
        together = list(pool.map(answer, range(64)))
    assert together == [(text, pytest.approx(logprobs, abs=1e-5)) for text, logprobs in map(answer, range(64))]


@pytest.mark.parametrize(
    ("family", "written"),
    [
        ("gemma4", f"<|channel>thought\nAsk<channel|>{GEMMA_CALL}{GEMMA_CALL}<|tool_response>"),
        ("qwen3_5", f"Ask\n</think>\n\n{QWEN_CALL}\n{QWEN_CALL}"),
    ],
)
def test_a_tool_is_called_and_its_result_goes_back(serve, monkeypatch, family, written):
    script(monkeypatch, model := marked_model(family), written, written, "At noon.", "At noon.")
    client, request = serve(model, context=4096).client, HELLO | {"tools": TOOLS}
    whole = client.chat.completions.create(**request, reasoning_effort="high")
    with client.chat.completions.stream(**request, reasoning_effort="high") as stream:
        streamed = stream.get_final_completion()
    for (choice,) in (whole.choices, streamed.choices):
        message = choice.message
        assert (message.content or "", message.reasoning_content, choice.finish_reason) == ("", "Ask", "tool_calls")
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == [CALLED["arguments"]] * 2
        results = [{"role": "tool", "tool_call_id": call.id, "content": "12:00"} for call in message.tool_calls]
        final = client.chat.completions.create(**request | {"messages": [*HELLO["messages"], message, *results]})
        assert (final.choices[0].message.content, final.choices[0].finish_reason) == ("At noon.", "stop")


def test_a_completion_keeps_the_markers_that_a_chat_would_parse(serve, monkeypatch):
    script(monkeypatch, model := marked_model("gemma4"), written := f"<|channel>thought\nAsk<channel|>{GEMMA_CALL}")
    assert serve(model).client.completions.create(model="tiny", prompt="Hi", max_tokens=99).choices[0].text == written


def test_pictures_and_clips_reach_the_model(serve):
    client = serve(jaxmodels.load("gemma4-nano", dtype="float32"), slots=1).client
    digit, speech = (
        json.loads((BUNDLED / f"{name}.jsonl").read_text().splitlines()[0]) for name in ("digits", "speech")
    )

    def answer(part, text):
        messages = [{"role": "user", "content": [part, {"type": "text", "text": text}]}]
        return client.chat.completions.create(model="tiny", messages=messages, temperature=0).choices[0].message.content

    url, clip = f"data:image/png;base64,{in_base64(BUNDLED / digit['image'])}", BUNDLED / speech["audio"]
    assert answer({"type": "image_url", "image_url": {"url": url}}, digit["prompt"]) == digit["answer"]
    sound = {"type": "input_audio", "input_audio": {"data": in_base64(clip), "format": "wav"}}
    assert answer(sound, "Transcribe this audio.") == speech["answer"]

    transcribe = client.audio.transcriptions.create
    assert transcribe(model="tiny", file=clip).text == speech["answer"]
    assert transcribe(model="tiny", file=clip, response_format="text") == f"{speech['answer']}\n"
    verbose = transcribe(model="tiny", file=clip, response_format="verbose_json")
    assert [(each.start, each.end, each.text) for each in verbose.segments] == [(0, verbose.duration, speech["answer"])]
    with pytest.raises(openai.BadRequestError, match="Cannot decode"):
        transcribe(model="tiny", file=("clip.wav", b"not sound"))
    with pytest.raises(openai.BadRequestError, match="response_format"):
        transcribe(model="tiny", file=clip, response_format="srt")


def test_a_second_turn_reuses_the_first_and_says_so(serve):
    client = serve(tiny("llama")).client
    messages = [{"role": "user", "content": "The river rises in a bog. " * 4}]
    options = {"model": "tiny", "temperature": 0, "max_tokens": 4}
    first = client.chat.completions.create(messages=messages, **options)
    messages += [
        {"role": "assistant", "content": first.choices[0].message.content},
        {"role": "user", "content": "Why?"},
    ]
    second = client.chat.completions.create(messages=messages, **options)
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens
    (alone,) = tiny("llama").generate_batch([messages], temperature=0, max_new_tokens=4)
    assert second.choices[0].message.content == alone.text


def test_two_dozen_chats_that_take_turns_each_reuse_their_last(serve):
    """A recurrent model keeps several copies of each turn."""
    client = serve(tiny("qwen3_5")).client
    rules = "The river rises in a bog. " * 3
    chats = [[{"role": "system", "content": f"{number}. {rules}"}] for number in range(24)]
    for turn in range(2):
        for messages in chats:
            messages.append({"role": "user", "content": rules})
            reply = client.chat.completions.create(model="tiny", messages=messages, temperature=0, max_tokens=1)
            messages.append({"role": "assistant", "content": "Yes."})
            assert (reply.usage.prompt_tokens_details.cached_tokens > reply.usage.prompt_tokens / 2) == bool(turn)
