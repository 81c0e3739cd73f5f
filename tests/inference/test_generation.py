import contextlib

import jax
import numpy as np
import pytest

import jaxmodels
from jaxmodels.checkpoint.read.load import abstract_module
from jaxmodels.checkpoint.read.opening import open_blank
from jaxmodels.inference import engine, passes
from jaxmodels.inference.compilation import FlatModule
from jaxmodels.inference.sampling import Sampling
from jaxmodels.inference.session import DecodeSession, RowRequest
from jaxmodels.inference.settings import GenerationSettings
from jaxmodels.inference.towers import run_frames
from jaxmodels.inputs.prompt import Prompt, user_turn
from tests.support import CLIP, FAMILIES, MULTIMODAL, SQUARE, TEXT_PROMPT, WIDE, edit_json, edit_tensors, error, tiny

GREEDY = {"temperature": 0, "max_new_tokens": 10}
forward = jax.jit(lambda module, ids: jax.nn.log_softmax(module(ids)))


def uncached_logprobs(module, ids):
    """Of each token after the first. Padded, so that all lengths share one compilation."""
    logprobs = np.asarray(forward(module, np.pad(ids, (0, 320 - len(ids)))[None]))[0]
    return logprobs[np.arange(len(ids) - 1), ids[1:]]


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, duration, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("length", [1, 7, 8, 9, 20, 245])
def test_cached_decoding_and_a_second_turn_equal_one_pass(family, length):
    """The window is 8, and the longest prompt outgrows the first cache."""
    module, rng = tiny(family).module, np.random.default_rng(length)
    ids, session, got = rng.integers(10, 300, length).tolist(), DecodeSession(module, 1), {}
    for _ in range(2):
        session.prefill([Prompt(tuple(ids))], [len(ids) - 1])
        for count in (1, 12, 7):
            found = session.decode({0: RowRequest(ids[-1], count, GenerationSettings(Sampling(1.0)))})
            for token, logprob, _ in found[0]:
                got[len(ids) - 1] = logprob
                ids.append(token)
        ids += rng.integers(10, 300, 11).tolist()
    assert error(list(got.values()), uncached_logprobs(module, ids)[list(got)]) < 1e-5


@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_equals_its_prompts_alone(family):
    model, prompts = tiny(family), ["Hi", TEXT_PROMPT * 2, TEXT_PROMPT]
    if family in MULTIMODAL:
        prompts[0] = [user_turn("Hi", image=[WIDE], audio=[CLIP])]
    for prompt, batched in zip(prompts, model.generate_batch(prompts, **GREEDY), strict=True):
        alone = model.generate(prompt, **GREEDY)
        assert batched.token_ids == alone.token_ids
        assert error(batched.logprobs, alone.logprobs) < 1e-5


def test_samples_follow_the_seed_and_not_the_batch_size():
    def tokens(**options):
        replies = tiny("llama").generate_batch([TEXT_PROMPT] * 3, temperature=1, max_new_tokens=8, **options)
        return [reply.token_ids for reply in replies]

    first = tokens(seed=1)
    assert first == tokens(seed=1, batch_size=1) != tokens(seed=2)
    assert first[0] != first[1]


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_replies_do_not_depend_on_how_many_tokens_a_call_makes(monkeypatch, family):
    """The longer prompt outgrows the first cache during its reply."""
    monkeypatch.setattr("jaxmodels.inference.running.RESERVED_IN_A_BATCH", 1)
    model, prompts, replies = tiny(family), [Prompt(tuple(range(10, 260))), Prompt((11, 12))], []
    for seconds in (0, 1000):
        monkeypatch.setattr(engine, "_SECONDS_PER_CALL", seconds)
        generations = [model._runner.generation(each, {"temperature": 1, "max_new_tokens": 50}) for each in prompts]
        replies.append(model._runner.replies(generations, 2, 2))
    assert replies[0] == replies[1]
    assert len(replies[0][0].token_ids) > 6


def test_streamed_pieces_make_up_the_reply():
    options = {"temperature": 1, "max_new_tokens": 60}
    pieces = list(tiny("llama").stream(TEXT_PROMPT, **options))
    assert len(pieces) > 10
    assert "".join(pieces) == tiny("llama").generate(TEXT_PROMPT, **options).text


@pytest.mark.parametrize("family", MULTIMODAL)
def test_chat_equals_the_whole_conversation(family):
    model = tiny(family)
    chat = model.chat()
    chat.send("What is this?", image=SQUARE, **GREEDY)
    next(chat.stream("Never mind.", **GREEDY))
    second = chat.send("And then?", **GREEDY)
    assert [message["role"] for message in chat.messages] == ["user", "assistant"] * 2
    whole = model.generate(chat.messages[:-1], **GREEDY)
    assert (second.prompt_token_ids, second.token_ids) == (whole.prompt_token_ids, whole.token_ids)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "tokenizer_config.json"])
def test_a_stop_token_from_any_file_stops_its_own_row(copy_of, file):
    prompts, folder = [TEXT_PROMPT, "Hi", "Hello"], copy_of("llama")
    free = tiny("llama").generate_batch(prompts, raw=True, **GREEDY)
    index, stop = next((i, token) for i, token in enumerate(free[0].token_ids) if token not in free[1].token_ids)
    setting = {"eos_token": tiny("llama").tokenizer.token(stop)} if "tokenizer" in file else {"eos_token_id": [stop]}
    edit_json(folder / file, lambda values: values.update(setting))
    stopped, other, _ = jaxmodels.load(folder, dtype="float32").generate_batch(prompts, raw=True, **GREEDY)
    assert (stopped.token_ids, stopped.finish_reason) == (free[0].token_ids[: index + 1], "stop")
    assert stopped.text == tiny("llama").tokenizer.decode(stopped.token_ids[:-1])
    assert other.token_ids == free[1].token_ids


def test_the_end_of_the_context_is_reported(copy_of):
    edit_json((folder := copy_of("llama")) / "config.json", lambda values: values.update(max_position_embeddings=30))
    model = jaxmodels.load(folder, dtype="float32")
    reply = model.generate(TEXT_PROMPT, raw=True)
    assert (len(reply.prompt_token_ids + reply.token_ids), reply.finish_reason) == (30, "context")
    with pytest.raises(jaxmodels.InputError, match="context is 30"):
        model.generate(TEXT_PROMPT * 3)


def test_non_finite_logits_raise(copy_of):
    edit_tensors(folder := copy_of("llama"), lambda tensors: tensors["model.norm.weight"].fill(np.nan))
    with pytest.raises(jaxmodels.InputError, match="NaN"):
        jaxmodels.load(folder, dtype="float32").generate("Hi")


@pytest.mark.slow
def test_fifty_varied_requests_compile_little_and_only_once():
    model, rng = tiny("gemma3n"), np.random.default_rng(0)
    requests = [
        {
            "prompt": "word " * rng.integers(1, 40),
            "image": [np.zeros((*rng.integers(20, 200, 2), 3), np.uint8)] * rng.integers(3),
            "audio": [(np.zeros(rng.integers(1000, 40_000)), 16_000)] * rng.integers(2),
            "temperature": rng.choice([0, 0.5, 1]),
            "top_k": rng.integers(20),
        }
        for _ in range(50)
    ]
    # One image and two clip lengths, and for two cache lengths an empty cache, two sizes of chunk and a step.
    # The prefix cache adds copies: of each shape of array, and between the two lengths.
    for limit, copy_limit in (3 + 2 * 4, 6 + 4), (0, 0):
        with compilations() as seen:
            for request in requests:
                model.generate(**request, max_new_tokens=2)
        copies = sum("copy" in name for name in seen)
        assert len(seen) - copies <= limit and copies <= copy_limit, seen
    with compilations() as seen:
        jax.jit(lambda x: x + 1)(0)
    assert seen


@pytest.mark.parametrize("family", MULTIMODAL)
def test_batched_towers_equal_single_inputs(family):
    model, rng = tiny(family), np.random.default_rng(0)
    clips = [(rng.normal(0, 0.1, samples), 16_000) for samples in (600, 480_000, 16_000, 9000)]
    media = [model._runner.processor.prepare("audio", clip) for clip in clips]
    for item, clip, batched in zip(media, clips, run_frames(model.module, media, batch=2), strict=True):
        assert error(batched[0, : item.soft_tokens], model.embed(audio=clip)) < 1e-5


def test_a_sliding_layer_caches_only_its_window_and_a_sharing_layer_nothing():
    cache = tiny("gemma3n").module.empty_cache(1, 256)
    assert [layer and layer.keys.shape[2] for layer in cache] == [8, 256, None, None]


def test_a_step_takes_over_the_cache():
    session = DecodeSession(tiny("llama").module, 1)
    session.reserve(10)
    before = session._cache[0].keys
    session.decode({0: RowRequest(5, 1, GenerationSettings())})
    assert before.is_deleted()


def test_the_decoding_loop_keeps_no_wider_copy_of_the_weights(copy_of):
    sizes = {"vocab_size": 8192, "hidden_size": 256, "intermediate_size": 1024}
    edit_json((folder := copy_of("llama")) / "config.json", lambda values: values.update(sizes))
    checkpoint = open_blank(folder, None, None)
    module = abstract_module(checkpoint.family, checkpoint.config(["decoder"]))
    module = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, "bfloat16"), module)
    cache, session = jax.eval_shape(lambda module: module.empty_cache(1, 256), module), DecodeSession(module, 1)
    session.capacity = 256
    rows = session.decode_inputs({0: RowRequest(5, 4, GenerationSettings())})
    lowered = passes.decode.jitted.lower(FlatModule.of(module), cache, rows, np.zeros(1, np.int32))
    memory = lowered.compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes / 2


def test_a_raw_prompts_placeholder_without_its_picture_is_refused():
    model = tiny("gemma4")
    placeholder = model.tokenizer.token(model.module.config.placeholder_ids[0])
    with pytest.raises(jaxmodels.InputError, match="placeholder"):
        model.generate(f"What is {placeholder}?", raw=True)
