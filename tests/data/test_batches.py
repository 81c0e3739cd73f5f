import jax
import numpy as np
import pytest

from jaxmodels import InputError
from jaxmodels.data.batches.packing import PackedSequences
from jaxmodels.data.sources.opening import open_rows
from jaxmodels.data.sources.options import DataOptions
from jaxmodels.data.workers import prefetched
from jaxmodels.evaluation.suite import BUNDLED
from jaxmodels.training.objectives.forward import target_logprobs
from tests.support import CLIP, MULTIMODAL, SQUARE, TEXT_PROMPT, VIDEO, WIDE, edit_json, error, tiny
from tests.training.rig import TEXT_ROWS, chat, dataset, indexed, objective

summed_loss = jax.jit(lambda module, batch: -target_logprobs(module, batch).sum())


def spelt(family, ids):
    return "".join(map(tiny(family).tokenizer.token, ids))


@pytest.mark.parametrize(
    ("family", "end"), [("gemma3n", "<end_of_turn>"), ("gemma4", "<turn|>"), ("llama", "<|im_end|>")]
)
def test_only_replies_and_their_ends_are_scored(family, end):
    row = {"messages": chat("One?", "Yes")["messages"] + chat("Two?", "No")["messages"]}
    batch = PackedSequences(dataset(family, [row]), 100, False, 0).batch([0])
    assert spelt(family, batch.targets[batch.targets >= 0].tolist()) == f"Yes{end}No{end}"


@pytest.mark.parametrize("family", MULTIMODAL)
def test_exactly_one_bos(family):
    data = dataset(family, [{"text": "Hi"}, {"text": "<bos>Hi"}, chat("Hi", "Yes"), {"prompt": "Hi", "answer": "Yes"}])
    assert [data.example(row).prompt.token_ids.count(2) for row in range(4)] == [1] * 4


@pytest.mark.parametrize("family", MULTIMODAL)
def test_the_loss_on_media_is_what_generation_gives(family):
    model, short = (
        tiny(family),
        {"image": [WIDE, SQUARE], "audio": [CLIP]} | ({"video": [VIDEO]} if family == "gemma4" else {}),
    )
    data = dataset(family, [chat("What?", "A", **short), chat("And?", "B", audio=[BUNDLED / "speech/00.flac"])])
    sequences = PackedSequences(data, 512, True, 0)
    want = 0
    for example in map(data.example, range(2)):
        ((logprobs, _),) = model._runner.session(1).score([example.prompt])
        want -= logprobs[example.scored[1:]].sum()
    assert error(summed_loss(model.module, sequences.batch([*range(sequences.per_epoch), None])), want) < 1e-5


def test_a_packed_example_does_not_feel_the_one_before():
    def second_loss(first):
        sequences = PackedSequences(dataset("llama", [{"text": first}, {"text": "Where?"}]), 64, True, 0)
        assert [piece.row for piece in sequences[0]] == [0, 1]  # The longer comes first.
        batch = sequences.batch([0])
        batch.targets[0, : sequences[0][0].inputs] = -1
        return summed_loss(tiny("llama").module, batch)

    assert error(second_loss("Bread needs four things."), second_loss("The Moon is far")) < 1e-6


def test_each_epoch_holds_every_target_once_in_a_new_order():
    data = dataset("llama", [{"text": TEXT_PROMPT * 9}, *TEXT_ROWS])
    sequences = PackedSequences(data, 64, True, 0)
    first = sequences.batch(range(sequences.per_epoch)).targets
    want = [token for row in map(data.example, range(13)) for token in np.array(row.prompt.token_ids)[row.scored]]
    assert sorted(first[first >= 0]) == sorted(want)
    assert [sequences[n] for n in range(3)] != [sequences[sequences.per_epoch + n] for n in range(3)]
    assert PackedSequences(data, 64, True, 0)[99] == sequences[99]


def test_a_limit_inside_an_image_or_before_the_reply_drops_the_row():
    data = dataset("gemma4", [chat("Hi", "Yes", image=[SQUARE]), TEXT_ROWS[0], chat(TEXT_PROMPT * 3, "No")])
    assert PackedSequences(data, 48, True, 0).per_epoch == 1
    with pytest.raises(InputError, match="--sequence-length"):
        PackedSequences(data, 8, True, 0)


def test_all_bad_rows_are_reported_by_line():
    rows = [TEXT_ROWS[0], {"messages": TEXT_ROWS[0]["messages"][:1]}, 7, chat("Hi", "Yes", image=[CLIP]), {"a": 1}]
    with pytest.raises(InputError, match=r"(?s)4 rows.*line 2.*no assistant.*line 3.*line 4.*decode.*line 5"):
        dataset("gemma4", rows)


def test_a_text_file_streams_in_blocks_that_lose_nothing():
    file = BUNDLED / "text.txt"
    blocks = [row.text("text") for row in open_rows(file, DataOptions(text_block=500))]
    assert len(blocks) > 3
    assert "".join(blocks) == file.read_text()


def test_prefetching_keeps_the_order_and_runs_little_ahead():
    made = []
    batches = prefetched(lambda number: made.append(number) or number, range(1000))
    assert [next(batches) for _ in range(5)] == [0, 1, 2, 3, 4]
    assert len(made) <= 8


def source(family, rows, **settings):
    made = objective(family, **settings)
    return made.batch_source(indexed(made, rows), 0)


def noise(side):
    return np.random.default_rng(side).integers(0, 256, (side, side, 3), np.uint8)


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5"])
def test_packed_pictures_and_an_outlier_give_the_loss_of_the_rows_alone(family):
    rows = [chat("?", "A" * number, image=[noise(32)]) for number in range(12)]
    rows += [chat("?", "B", image=[noise(32 + number) for number in range(3)]), *TEXT_ROWS[:3]]
    packed, alone = (source(family, rows, sequence_length=256, pack=pack) for pack in (True, False))
    assert packed.per_epoch < alone.per_epoch / 2
    first, second = (each.batch(range(each.per_epoch)) for each in (packed, alone))
    assert set(first.media) == {"image", "image outliers"}
    assert error(summed_loss(tiny(family).module, first), summed_loss(tiny(family).module, second)) < 1e-5


@pytest.mark.parametrize("kept", [True, False])
def test_one_large_photo_does_not_pad_the_other_batches(copy_of, kept):
    folder = copy_of("qwen3_5")
    edit_json(
        folder / "processor_config.json", lambda values: values["image_processor"]["size"].update(longest_edge=10**7)
    )
    small = [chat("?", "A", image=[noise(24)])] * 16
    plain, mixed = (
        source(folder, rows, pack=False)
        for rows in (small, [*small, chat("?", "A", image=[noise(200 if kept else 1000)])])
    )
    sizes = [
        sum(array.nbytes for array in jax.tree.leaves(each.batch([n]).media))
        for each in (plain, mixed)
        for n in range(17)
    ]
    assert sum(size != sizes[0] for size in sizes) == kept
    assert kept or mixed.length == plain.length


def test_every_host_gets_the_shapes_of_the_whole_batch():
    rows = [*[chat("?", "A", image=[SQUARE])] * 11, chat("?", "A", image=[SQUARE] * 3)]
    sequences = source("gemma4", rows, pack=False)
    whole = sequences.batch(range(12))
    for row in range(12):
        np.testing.assert_equal(
            sequences.batch(range(12), [row]), jax.tree.map(lambda x, row=row: x[row : row + 1], whole)
        )


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5"])
def test_a_pictures_tokens_and_a_sequences_pictures_can_be_limited(family):
    rows = [chat("?", "A", image=[noise(200)])] * 8
    free, capped = (
        source(family, rows, sequence_length=512, **limits) for limits in ({}, {"max_image_tokens": 4, "images": 2})
    )
    assert len(capped.dataset.example(0).prompt.placeholders) <= 4 < len(free.dataset.example(0).prompt.placeholders)
    assert (capped.per_epoch, capped.batch([0]).media["image"][0].shape[1]) == (4, 2)


def test_a_mix_of_short_text_and_pictures_fills_its_sequences():
    rows = [
        row for number in range(100) for row in (TEXT_ROWS[number % 12], chat("?" * (number % 9), "A", image=[SQUARE]))
    ]
    sequences = source("gemma4", rows, sequence_length=256)
    batch = sequences.batch(range(sequences.per_epoch))
    assert batch.size >= 0.9 * batch.tokens.size


def test_each_piece_of_a_long_text_starts_with_bos():
    sequences = source("gemma4", [{"text": TEXT_PROMPT * 9}], sequence_length=32)
    batch = sequences.batch(range(sequences.per_epoch))
    assert set(batch.tokens[batch.positions == 0]) == {2}
    assert sorted(batch.targets[batch.targets >= 0]) == sorted(sequences.dataset.example(0).prompt.token_ids[1:])
