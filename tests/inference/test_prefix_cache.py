import copy

import jax
import numpy as np
import pytest
from flax import nnx

import jaxmodels
from jaxmodels.inference.prefill import prefill_together
from jaxmodels.inference.runner import Runner
from jaxmodels.inference.session import DecodeSession
from jaxmodels.inputs.prompt import Prompt, user_turn
from jaxmodels.parallel.sharding import Devices
from tests.inference.test_engine import assert_same, slow, sweep
from tests.support import FIXTURES, SQUARE, WIDE, error, tiny

GREEDY = {"temperature": 0, "max_new_tokens": 4}
RULES = "The river rises in a bog. " * 4
KINDS_OF_CACHE = ["llama", "gemma4", "qwen3_5"]
"""Full attention, ring buffers of 8 entries, and recurrent states."""


def without_reuse(model):
    model = copy.copy(model)
    model._runner.prefix_cache_gb = 0
    model._runner._last_prefixes = None
    return model


def as_new(model):
    model = copy.copy(model)
    model._runner._last_prefixes = None
    return model


def on_devices(family, mesh, pmap):
    one = tiny(family)._runner
    if not (mesh or pmap):
        return one
    devices = Devices.choose(mesh, pmap, None, jax.devices()[: 2 if pmap else 4])
    return Runner(one.checkpoint, np.dtype("float32"), None, devices)


def token_prompts(count, shared=70, seed=0):
    rng = np.random.default_rng(seed)
    start = rng.integers(20, 300, shared).tolist()
    return [Prompt((*start, 20 + number, *rng.integers(20, 300, 9).tolist())) for number in range(count)]


@pytest.fixture
def read(monkeypatch):
    """The number of tokens in each chunk that is prefilled or scored, in all its rows."""
    counts, chunks = [], DecodeSession._chunks

    def counted(self, *arguments):
        for chunk in chunks(self, *arguments):
            counts.append(int((chunk.positions >= 0).sum()))
            yield chunk

    monkeypatch.setattr(DecodeSession, "_chunks", counted)
    return counts


@pytest.mark.parametrize("family", [*KINDS_OF_CACHE, sweep("gemma3n"), sweep("gemma4_unified")])
def test_a_second_turn_reads_only_what_is_new(family, read):
    model = tiny(family)
    media = {"image": SQUARE} if "vision" in model.parts else {}
    chat = model.chat()
    chat.send(RULES, **media, **GREEDY)
    read.clear()
    second = chat.send("And then?", **GREEDY)
    # The reply may be read again, since the template need not write it with the same tokens.
    first_message = model._runner.prompt(chat.messages[:1], await_reply=False)
    assert sum(read) <= len(second.prompt_token_ids) - len(first_message.token_ids)
    assert_same([second], [without_reuse(model).generate(chat.messages[:-1], **GREEDY)])


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5", sweep("gemma4_unified")])
def test_another_picture_in_the_same_tokens_is_read_again(family):
    model, rng = as_new(tiny(family)), np.random.default_rng(0)
    turns = [[user_turn(RULES, image=[rng.integers(0, 256, (64, 64, 3), np.uint8)])] for _ in range(2)]
    replies = [model.generate(turn, **GREEDY) for turn in (*turns, *turns)]
    assert replies[0].prompt_token_ids == replies[1].prompt_token_ids
    assert replies[0].logprobs != replies[1].logprobs
    assert_same(replies, [without_reuse(model).generate(turn, **GREEDY) for turn in turns] * 2)


def test_a_picture_that_was_seen_before_does_not_go_through_its_tower(monkeypatch):
    model = as_new(tiny("gemma4"))
    model.generate(RULES, image=WIDE, **GREEDY)
    encoded = []
    monkeypatch.setattr("jaxmodels.inference.session.run_frames", lambda _, media, *rest: encoded.extend(media) or [])
    model.generate(RULES, image=WIDE, **GREEDY)
    assert encoded == []


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_a_system_prompt_is_read_once(family, read):
    model = as_new(tiny(family))
    model.generate("One", system=RULES, **GREEDY)
    read.clear()
    second = model.generate("Two", system=RULES, **GREEDY)
    assert sum(read) < len(second.prompt_token_ids) - len(model.tokenizer.encode(RULES))
    assert_same([second], [without_reuse(model).generate("Two", system=RULES, **GREEDY)])


@pytest.mark.parametrize("family", KINDS_OF_CACHE)
def test_the_start_that_a_batchs_prompts_share_is_read_once(family, read):
    """The shared tokens end within a message, as few-shot examples in one prompt do."""
    prompts = token_prompts(6)

    def replies(model, slots):
        return model._runner.replies([model._runner.generation(each, GREEDY) for each in prompts], 6, slots)

    together = replies(tiny(family), 3)
    assert sum(read) == 70 + 6 * 9
    assert_same(together, replies(without_reuse(tiny(family)), 1))


@pytest.mark.parametrize(
    ("family", "mesh", "pmap"),
    [("qwen3_5", None, False), slow("llama", "data=2,tensor=2", False), slow("llama", None, True)],
)
def test_the_rows_of_a_group_read_their_prompt_once(family, mesh, pmap, read):
    """Each row has a prompt of its own with the same tokens, and the slots end within a group."""
    runner = on_devices(family, mesh, pmap)
    prompts = [Prompt(token_prompts(1, seed=group)[0].token_ids) for group in range(2) for _ in range(4)]

    def replies(runner, slots):
        options = {"temperature": 1, "max_new_tokens": 4}
        return runner.replies([runner.generation(each, options, n) for n, each in enumerate(prompts)], 8, slots)

    together = replies(runner, 8 if mesh or pmap else 3)
    assert sum(read) == 2 * 79
    assert_same(together, replies(without_reuse(tiny(family))._runner, 1))


@pytest.mark.parametrize("family", KINDS_OF_CACHE)
def test_scoring_reads_a_shared_start_once(family, read):
    runner, prompts = tiny(family)._runner, token_prompts(4)
    prefixes, scores = runner.prefix_cache(), []
    for batch in prompts[:2], prompts[2:]:
        session = runner.session(2)
        prefill_together(session, batch, [75, 75], prefixes)
        for _ in range(2):
            with session.branch(80) as branch:
                batch_scores = branch.score(batch)
        scores += batch_scores
    assert sum(read) == 70 + 4 * 5 + 2 * 4 * 4
    alone = runner.session(2).score(prompts[2:])
    assert error([each.logprobs for each in scores[2:]], [each.logprobs[75:] for each in alone]) < 1e-5


@pytest.mark.parametrize(("family", "pmap"), [("qwen3_5", False), slow("llama", True)])
def test_a_reply_that_ended_in_a_batch_is_not_read_again(family, pmap, read):
    """Under pmap it ends on the second device, where its next turn has to go too."""
    runner = on_devices(family, None, pmap)
    engine = runner.engine(3)
    before, first, after = [runner.generation(each, GREEDY) for each in token_prompts(3)]
    first.in_conversation = True
    list(engine.finish([before, first, after]))
    longer = Prompt((*first.prompt.token_ids, *first.reply.token_ids, 30, 31))
    read.clear()
    (second,) = engine.finish([runner.generation(longer, GREEDY)])
    assert (second.cached_tokens, read) == (83, [2])
    one = tiny(family)._runner
    assert_same([second.reply], one.replies([one.generation(longer, GREEDY)], 1, 1))


def test_changed_weights_reuse_nothing():
    model = as_new(tiny("llama"))
    model.module = nnx.clone(model.module)
    chat = model.chat()
    before = model.generate(RULES, **GREEDY)
    chat.send(RULES, **GREEDY)
    model.module.layer_0.attn.kv_einsum.w[...] *= 3
    after = model.generate(RULES, **GREEDY)
    assert after.logprobs != before.logprobs
    assert_same([after], [without_reuse(model).generate(RULES, **GREEDY)])
    assert_same([chat.send("More", **GREEDY)], [without_reuse(model).generate(chat.messages[:-1], **GREEDY)])


def test_the_least_recently_used_prefix_gives_way_to_the_budget():
    runner = without_reuse(tiny("llama"))._runner
    one_cache = sum(array.nbytes for array in jax.tree.leaves(runner.module.empty_cache(1, 256)))
    runner.prefix_cache_gb = 2.5 * one_cache / 1e9
    engine = runner.engine(1)
    reused = []
    for seed in 0, 1, 0, 2, 0, 1:
        (generation,) = engine.finish([runner.generation(token_prompts(1, seed=seed)[0], GREEDY)])
        reused.append(generation.cached_tokens > 0)
        assert engine.prefixes.size <= 2 * one_cache
    assert reused == [False, False, True, False, True, False]


def test_short_questions_after_one_prompt_keep_one_copy_of_it():
    runner = tiny("llama")._runner
    engine = runner.engine(3)
    list(engine.finish(runner.generation(prompt, GREEDY) for prompt in token_prompts(6)))
    assert engine.prefixes.size == sum(array.nbytes for array in jax.tree.leaves(runner.module.empty_cache(1, 256)))


def test_a_chat_keeps_its_last_turn_even_beyond_the_budget(read):
    model = without_reuse(tiny("llama"))
    model._runner.prefix_cache_gb = 1e-9
    chat = model.chat()
    first = chat.send(RULES, **GREEDY)
    read.clear()
    second = chat.send("And then?", **GREEDY)
    assert sum(read) <= len(second.prompt_token_ids) - len(first.prompt_token_ids)


def test_a_negative_budget_is_refused():
    with pytest.raises(jaxmodels.InputError, match="0 for none"):
        jaxmodels.load(FIXTURES / "llama", prefix_cache_gb=-1)
