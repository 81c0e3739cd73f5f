import json

import jax
import numpy as np
import pytest

from jaxmodels.data.sources.opening import open_rows
from jaxmodels.evaluation.tasks.likelihood import strided_windows
from jaxmodels.inference.session import DecodeSession
from jaxmodels.inputs.prompt import user_turn
from jaxmodels.metrics import ratio, word_errors, words
from tests.inference.scripted import script
from tests.support import CLIP, FIXTURES, SQUARE, TEXT_PROMPT, tiny, write_rows

TEXT = "The river rises in a peat bog.\n\nLower down it is joined by two larger streams, and then a third.\n"
forward = jax.jit(lambda module, ids: jax.nn.log_softmax(module(ids)))


def logprobs(ids):
    return np.asarray(forward(tiny("llama").module, np.pad(ids, (0, 64 - len(ids)))[None]))[
        0, range(len(ids) - 1), ids[1:]
    ]


@pytest.fixture
def evaluate(run, tmp_path):
    def evaluate(task, data, *flags, family="llama"):
        file = write_rows(tmp_path / "data.jsonl", data) if isinstance(data, list) else data
        common = ["--ckpt", FIXTURES / family, "--dtype", "float32", "--json", "--out", tmp_path / "samples.jsonl"]
        outcome = run("eval", *common, "--task", task, "--data", file, *flags)
        if outcome.status == 0:
            outcome.samples = [row.values for row in open_rows(tmp_path / "samples.jsonl")]
        return outcome

    return evaluate


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_perplexity_of_a_text_however_it_was_saved(evaluate, tmp_path, encoding, newline):
    (file := tmp_path / "mon café.TXT").write_text(TEXT, encoding, newline=newline)
    want = logprobs(tiny("llama").tokenizer.encode(TEXT))
    result = evaluate("perplexity", file).json
    assert result["tokens"] == len(want)
    assert result["perplexity"] == pytest.approx(np.exp(-want.mean()), 1e-5)


def test_a_text_that_spells_its_bos_is_scored_as_one_that_does_not(evaluate):
    plain, spelt = (evaluate("perplexity", [{"text": start + TEXT}], family="gemma4").json for start in ("", "<bos>"))
    assert plain == spelt


def test_strided_perplexity_over_rows(evaluate):
    want = []
    for text in (TEXT, TEXT_PROMPT):
        ids = tiny("llama").tokenizer.encode(text)
        for start, first, end in strided_windows(len(ids), 16, 5):
            want.extend(logprobs(ids[start:end])[first - start - 1 :])
    result = evaluate("perplexity", [{"text": TEXT}, {"text": TEXT_PROMPT}], "--window", 16, "--stride", 5).json
    assert result["perplexity"] == pytest.approx(np.exp(-np.mean(want)), 1e-5)


@pytest.mark.parametrize("length", [2, 15, 16, 17, 40])
def test_windows_score_each_token_once_with_full_context(length):
    windows = list(strided_windows(length, 16, 5))
    assert [token for _, first, end in windows for token in range(first, end)] == list(range(1, length))
    assert all(end - start == min(16, length) for start, _, end in windows)


def test_perplexity_does_not_score_soft_tokens(evaluate):
    messages = [user_turn("Hi", image=[SQUARE]), {"role": "assistant", "content": "A square."}]
    ids = tiny("gemma3n")._runner.prompt(messages, await_reply=False).token_ids
    assert evaluate("perplexity", [{"messages": messages}], family="gemma3n").json["tokens"] == len(ids) - 1 - 4


def test_multiple_choice_scores_each_choice_after_one_reading_of_its_context(evaluate, monkeypatch):
    rows = [
        {"prompt": "The river rises in a", "choices": ["bog", "loaf of bread", "map"], "answer": 0},
        {"prompt": "Bread needs", "choices": ["flour", "tides"], "answer": "tides"},
    ]
    starts, score = [], DecodeSession.score
    monkeypatch.setattr(
        DecodeSession, "score", lambda self, each: (starts.append(len(self.history[0])), score(self, each))[1]
    )
    outcome, encode = evaluate("multiple-choice", rows), tiny("llama").tokenizer.encode
    for row, sample in zip(rows, outcome.samples, strict=True):
        shared = len(encode(row["prompt"]))
        want = [logprobs(encode(f"{row['prompt']} {choice}"))[shared - 1 :].sum() for choice in row["choices"]]
        assert sample["logprobs"] == pytest.approx(want, 1e-5)
        assert sample["chosen"] == np.argmax(want)
    assert starts == [len(encode(rows[0]["prompt"])) - 1] * 3
    right = [outcome.samples[0]["chosen"] == 0, outcome.samples[1]["chosen"] == 1]
    assert outcome.json["metrics"]["accuracy"]["value"] == np.mean(right)


def test_exact_match_and_word_error_rate_on_media(evaluate):
    seen = tiny("gemma3n").generate("What?", image=SQUARE, audio=CLIP, temperature=0, max_new_tokens=12).text
    row, flags = {"prompt": "What?", "image": SQUARE, "audio": CLIP}, ("--max-new-tokens", 12, "--batch-size", 1)
    rows = [{**row, "answer": f" {seen}!"}, {**row, "answer": f"{seen} and more"}]
    matched = evaluate("exact-match", rows, *flags, family="gemma3n")
    assert [sample["correct"] for sample in matched.samples] == [True, False]
    assert matched.json["metrics"]["exact_match"] == {"data": "data.jsonl", "value": 0.5, "stderr": 0.5, "samples": 2}
    assert "2 of 2 replies were cut" in matched.err
    rate = evaluate("wer", rows, *flags, family="gemma3n").json["metrics"]["word_error_rate"]["value"]
    assert rate == pytest.approx(2 / (2 * len(words(seen)) + 2))


def test_words_and_their_errors():
    assert words("  Don\u2019t STOP, well-known: -3.5. ") == ["don't", "stop", "well", "known", "-3.5"]
    assert words("40-7.", spell_digits=True) == ["four", "zero", "seven"]
    assert word_errors(words("a b c d"), words("a x c d e")) == 2
    assert word_errors(words("a b"), []) == 2


def test_the_standard_error_of_a_ratio_matches_a_bootstrap():
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 30, 400)
    errors, draws = rng.binomial(lengths, rng.random(400)), rng.integers(400, size=(4000, 400))
    assert ratio(errors, lengths).stderr == pytest.approx(np.std(errors[draws].sum(1) / lengths[draws].sum(1)), 0.05)


@pytest.mark.parametrize(
    ("task", "line", "phrase"),
    [
        ("perplexity", b'{"text": ', "invalid JSON"),
        ("perplexity", b'"text"', "JSON object"),
        ("perplexity", b'{"txt": "a"}', "Its columns are txt"),
        ("perplexity", b'{"text": "caf\xe9"}', "UTF-8"),
        ("perplexity", b'{"messages": [{"role": "Elf", "content": "a"}]}', "the role 'Elf'"),
        ("multiple-choice", b'{"prompt": "a", "choices": ["b", "c"], "answer": 2}', "`answer` is 2"),
        ("multiple-choice", b'{"prompt": "a", "choices": ["b"], "answer": 0}', "`choices`"),
        ("exact-match", b'{"prompt": "a"}', "`answer` is absent"),
        ("exact-match", b'{"prompt": "a", "image": "absent.png", "answer": "b"}', "absent.png does not exist"),
        ("exact-match", b'{"prompt": "a", "image": "data.jsonl", "answer": "b"}', "Cannot decode the image"),
        ("exact-match", json.dumps({"prompt": "a " * 2000, "answer": "b"}).encode(), "context is 1024"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_named_by_its_line(evaluate, tmp_path, task, line, phrase):
    good = b'{"text": "a b", "prompt": "a", "choices": ["b", "c"], "answer": "b"}'
    (file := tmp_path / "data.jsonl").write_bytes(b"\n".join([good, b"", line]))
    evaluate(task, file, family="gemma3n").assert_refused("data.jsonl, line 3", phrase)


def test_every_window_of_a_long_text_starts_with_bos(evaluate, tmp_path, monkeypatch):
    firsts, score = [], DecodeSession.score
    monkeypatch.setattr(
        DecodeSession,
        "score",
        lambda self, prompts: firsts.extend(each.token_ids[0] for each in prompts) or score(self, prompts),
    )
    (file := tmp_path / "text.txt").write_text("One two three. " * 6)
    assert evaluate("perplexity", file, "--window", 32, family="gemma3n").status == 0
    assert len(firsts) > 2 and set(firsts) == {2}


@pytest.mark.parametrize("data", ["", "*.jsonl"], ids=["folder", "glob"])
def test_results_never_replace_a_file_that_the_data_stands_for(run, tmp_path, data):
    (file := tmp_path / "rows.jsonl").write_text('{"text": "a b"}')
    command = ("eval", "--ckpt", "gemma4-nano", "--task", "perplexity", "--data", tmp_path / data, "--out", file)
    run(*command).assert_refused("also an input")


def test_skipped_rows_and_cut_replies_are_counted(evaluate):
    rows = [{"prompt": "Hi", "answer": "b"}, {"prompt": "Hi"}, {"prompt": "a " * 2000, "answer": "b"}]
    result = evaluate("exact-match", rows, "--skip-bad-rows", "--max-new-tokens", 1).json
    assert (result["skipped_rows"], result["cut_replies"]) == (2, 1)


def test_a_reply_has_room_for_a_long_answer(evaluate, monkeypatch):
    script(monkeypatch, tiny("llama"), answer := "a peat bog, " * 30)
    assert len(tiny("llama").tokenizer.encode(answer)) > 128
    assert evaluate("exact-match", [{"prompt": "Hi", "answer": answer}]).json["metrics"]["exact_match"]["value"] == 1


def test_character_error_rate_ignores_case_spaces_and_punctuation(evaluate, monkeypatch):
    script(monkeypatch, tiny("llama"), "Sit ting!", "ab")
    outcome = evaluate(
        "cer", [{"prompt": "?", "answer": "kitten"}, {"prompt": "?", "answer": "A, b c"}], "--batch-size", 1
    )
    assert [(sample["errors"], sample["characters"]) for sample in outcome.samples] == [(3, 6), (1, 3)]
    assert outcome.json["metrics"]["character_error_rate"]["value"] == pytest.approx(4 / 9)
