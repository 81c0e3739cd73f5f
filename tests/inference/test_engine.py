import dataclasses
import json

import jax
import numpy as np
import pytest

import jaxmodels
from jaxmodels.inference import passes
from jaxmodels.inference.runner import Runner
from jaxmodels.inference.session import DecodeSession
from jaxmodels.inputs.prompt import Prompt
from jaxmodels.parallel.sharding import Devices
from tests.inference.test_generation import compilations
from tests.support import SQUARE, TEXT_PROMPT, edit_json, error, needs_references, run_reference, tiny


def varied_generations(runner, count, longest_prompt=60):
    rng = np.random.default_rng(0)
    for number in range(count):
        options = {
            "max_new_tokens": int(rng.integers(1, 25)),
            "temperature": rng.choice([0, 0.7, 1.5]),
            "top_k": rng.choice([0, 5]),
            "top_p": rng.choice([1, 0.8]),
            "min_p": rng.choice([0, 0.1]),
            "repetition_penalty": rng.choice([1, 1.3]),
            "presence_penalty": rng.choice([0, 1]),
            "seed": int(rng.integers(100)),
        }
        prompt = Prompt(tuple(rng.integers(20, 300, rng.integers(1, longest_prompt)).tolist()))
        if number == 5 and "vision" in runner.parts:
            prompt = runner.prompt("Hi", request={"image": SQUARE})
        yield runner.generation(prompt, options, number)


def assert_same(replies, expected):
    assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in expected]
    assert max(error(one.logprobs, other.logprobs) for one, other in zip(replies, expected, strict=True)) < 1e-5


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def sweep(*values):
    return pytest.param(*values, marks=(pytest.mark.slow, pytest.mark.sweep))


@pytest.mark.parametrize(
    ("family", "slots", "longest_prompt"),
    [("llama", 64, 60), ("llama", 3, 330), ("qwen3_5", 3, 60), sweep("gemma4", 3, 330), sweep("gemma3n", 8, 60)],
)
def test_64_concurrent_jobs_give_what_each_gives_alone(family, slots, longest_prompt):
    """With few slots rows are used again, and with long prompts the KV cache grows and shrinks."""
    runner = tiny(family)._runner
    together, alone = (runner.replies(varied_generations(runner, 64, longest_prompt), 64, each) for each in (slots, 1))
    assert_same(together, alone)


@pytest.mark.parametrize(("mesh", "pmap"), [slow("data=2,tensor=2", False), slow(None, True)])
def test_jobs_on_several_devices_give_what_they_give_on_one(mesh, pmap):
    one = tiny("llama")._runner
    devices = Devices.choose(mesh, pmap, None, jax.devices()[: 2 if pmap else 4])
    several = Runner(one.checkpoint, np.dtype("float32"), None, devices)
    assert_same(
        several.replies(varied_generations(several, 20, 330), 20, 5),
        one.replies(varied_generations(one, 20, 330), 20, 1),
    )


def test_a_waiting_job_takes_a_slot_as_soon_as_it_is_free(monkeypatch):
    steps, decode = [], DecodeSession.decode

    def counted(self, *arguments):
        found = decode(self, *arguments)
        steps.append(max(map(len, found.values())))
        return found

    monkeypatch.setattr(DecodeSession, "decode", counted)
    lengths = [30, 5, 5, 5, 5, 5, 5]
    own = [{"max_new_tokens": length} for length in lengths]
    replies = tiny("llama").generate_batch([TEXT_PROMPT] * 7, batch_size=2, temperature=0, per_prompt=own)
    assert [len(reply.token_ids) for reply in replies] == lengths
    assert sum(steps) == 30


def test_jobs_that_come_and_go_compile_a_bounded_number_of_programs():
    runner, rng = tiny("llama")._runner, np.random.default_rng(1)
    # Two batch sizes: an empty cache and a step for each, two copies between them, and one prefill.
    for limit in (7, 0):
        engine, generations = runner.engine(8), list(varied_generations(runner, 60))
        with compilations() as seen:
            while generations or engine.running or engine.waiting:
                engine.waiting.extend(generations.pop() for _ in range(min(rng.integers(3), len(generations))))
                list(engine.step())
        assert len(seen) <= limit, seen


def test_a_cancelled_or_failed_job_leaves_the_others_alone(monkeypatch):
    runner, prefill = tiny("llama")._runner, DecodeSession.prefill_chunks
    prompts, options = [Prompt((20 + number, 30)) for number in range(4)], {"max_new_tokens": 12, "temperature": 0}
    (expected,) = runner.replies([runner.generation(prompts[0], options)], 1, 1)

    def failing(self, given, stops):
        if given[0] == prompts[1]:
            raise MemoryError
        return prefill(self, given, stops)

    monkeypatch.setattr(DecodeSession, "prefill_chunks", failing)
    engine, generations = runner.engine(2), [runner.generation(prompt, options) for prompt in prompts]
    engine.waiting.extend(generations)
    list(engine.step(interleaves=False))
    generations[2].cancelled = generations[3].cancelled = True
    while engine.running:
        list(engine.step())
    assert isinstance(generations[1].error, MemoryError)
    assert [len(generation.reply.token_ids) for generation in generations[1:]] == [0, 1, 0]
    assert_same([generations[0].reply], [expected])


def configured(copy_of, **settings):
    edit_json((folder := copy_of("llama")) / "generation_config.json", lambda values: values.update(settings))
    return folder


def test_a_generation_config_is_honoured_or_named(copy_of, capfd):
    free = tiny("llama").generate(TEXT_PROMPT, max_new_tokens=40)
    settings = {"repetition_penalty": 50, "suppress_tokens": free.token_ids[:1], "max_new_tokens": 30}
    model = jaxmodels.load(configured(copy_of, **settings, num_beams=4, typical_p=0.5), dtype="float32")
    reply = model.generate(TEXT_PROMPT)
    assert len(set(free.token_ids)) < len(free.token_ids)
    assert len(set(reply.token_ids)) == len(reply.token_ids) == 30
    assert free.token_ids[0] not in reply.token_ids
    assert model.generate(TEXT_PROMPT, repetition_penalty=1).token_ids != reply.token_ids
    assert capfd.readouterr().err.count("ignores num_beams, typical_p.") == 1


@needs_references
def test_penalised_replies_equal_transformers(copy_of, tmp_path):
    free = tiny("llama").generate(TEXT_PROMPT, max_new_tokens=40)
    folder = configured(copy_of, repetition_penalty=1.3, suppress_tokens=free.token_ids[:2], max_new_tokens=40)
    run_reference("generate.py", [{"folder": folder, "ids": free.prompt_token_ids, "out": tmp_path / "ids.json"}])
    reply = jaxmodels.load(folder, dtype="float32").generate(TEXT_PROMPT)
    assert free.token_ids != reply.token_ids == json.loads((tmp_path / "ids.json").read_text())


def test_in_bfloat16_a_batch_differs_from_one_row_only_by_rounding():
    """So greedy replies can part only where two tokens are all but tied."""
    runner = tiny("llama", "bfloat16")._runner
    prompts = [Prompt(tuple(range(20 + number, 40 + 3 * number))) for number in range(8)]

    def finished(slots):
        generations = [runner.generation(prompt, {"max_new_tokens": 24, "temperature": 0}) for prompt in prompts]
        for generation in generations:
            generation.settings = dataclasses.replace(generation.settings, top_logprobs=2)
        list(runner.engine(slots).run(generations))
        return generations

    for together, alone in zip(finished(8), finished(1), strict=True):
        for mine, own in zip(together.top_logprobs, alone.top_logprobs, strict=False):
            assert mine[0][1] == pytest.approx(own[0][1], abs=0.05)
            if mine[0][0] != own[0][0]:
                assert own[0][1] - own[1][1] < 0.1
                break


def test_a_long_prompt_holds_up_no_reply_for_more_than_a_chunk(monkeypatch):
    """That goes for a reply that is running, and for the first token of a short prompt that comes later."""
    runner, calls = tiny("llama")._runner, []
    run = DecodeSession._run
    monkeypatch.setattr(DecodeSession, "_run", lambda self, jit, *rest: calls.append(jit) or run(self, jit, *rest))
    prompts = [Prompt((20, 21)), Prompt(tuple(20 + place % 250 for place in range(450))), Prompt((22, 23, 24))]
    options = {"max_new_tokens": 12, "temperature": 0}
    running, long, short = generations = [runner.generation(prompt, options) for prompt in prompts]
    engine = runner.engine(3)
    for generation in generations:
        engine.waiting.append(generation)
        list(engine.step())
    assert [len(generation.reply.token_ids) for generation in (running, long, short)] == [3, 0, 1]
    list(engine.run([]))
    order = "".join({passes.prefill: "p", passes.decode: "d"}.get(call, "") for call in calls)
    assert order.startswith("pd" * 6) and order.count("p") == 6
    alone = runner.replies([runner.generation(prompt, options) for prompt in prompts], 3, 1)
    assert_same([generation.reply for generation in generations], alone)


def test_a_prompt_that_is_cancelled_as_it_is_read_frees_its_slot():
    runner = tiny("llama")._runner
    prompt, options = Prompt(tuple(20 + place % 250 for place in range(450))), {"max_new_tokens": 12, "temperature": 0}
    engine, cancelled = runner.engine(1), runner.generation(prompt, options)
    engine.waiting.append(cancelled)
    assert list(engine.step()) == []
    cancelled.cancelled = True
    assert list(engine.run([])) == []
    (again,) = engine.finish([runner.generation(prompt, options)])
    assert again.cached_tokens == 128
    assert_same([again.reply], runner.replies([runner.generation(prompt, options)], 1, 1))


def test_the_cache_follows_each_rows_length_and_not_the_longests():
    runner = tiny("llama")._runner
    prompts = [Prompt(tuple(20 + place % 250 for place in range(length))) for length in (900, *range(2, 9))]
    generations = [runner.generation(prompt, {"max_new_tokens": 3, "temperature": 0}) for prompt in prompts]
    engine = runner.engine(8)
    engine.waiting.extend(generations)
    list(engine.step(interleaves=False))
    keys = engine._batch.session.snapshot().cache[0].keys
    # The rows need 11 pages of 256 entries, and whole rows would have 32.
    assert (keys.shape[0], keys.shape[2]) == (16, 256)
    list(engine.run([]))
    (alone,) = runner.replies([runner.generation(prompts[0], {"max_new_tokens": 3, "temperature": 0})], 1, 1)
    assert_same([generations[0].reply], [alone])
