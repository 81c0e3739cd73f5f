import itertools
import json

import numpy as np
import pytest
import soundfile

import jaxmodels
from jaxmodels.evaluation.suite import BUNDLED
from jaxmodels.inputs.audio.loading import load_audio, split_at_pauses
from jaxmodels.inputs.media import TRANSCRIPTION_PROMPT
from jaxmodels.models.gemma4.processor import Gemma4Processor
from tests.support import write_rows

RATE = 16_000


@pytest.mark.parametrize("seconds", [0.5, 30, 30.01, 61, 200])
def test_a_recording_is_cut_in_its_pauses_and_nothing_is_lost(seconds):
    samples = np.random.default_rng(0).normal(0, 0.1, int(seconds * RATE))
    is_pause = np.arange(len(samples)) % (7 * RATE) < 0.6 * RATE
    clips = split_at_pauses(np.where(is_pause, samples / 50, samples), RATE, 30 * RATE)
    assert (clips[0].start, clips[-1].stop) == (0, len(samples))
    assert all(one.stop == other.start and is_pause[one.stop] for one, other in itertools.pairwise(clips))
    assert all(min(RATE, len(samples)) <= clip.stop - clip.start <= 30 * RATE for clip in clips)
    assert (len(clips) == 1) == (seconds <= 30)


@pytest.mark.slow
def test_a_recording_longer_than_the_models_limit_is_transcribed_whole(run, tmp_path, monkeypatch):
    """The bundled model has learnt clips of three digits, so its limit is lowered to about one of those."""
    rows = [json.loads(line) for line in (BUNDLED / "speech.jsonl").read_text().splitlines()[:3]]
    clips = [load_audio(BUNDLED / row["audio"], RATE, 1, 30 * RATE) for row in rows]
    monkeypatch.setattr(Gemma4Processor, "longest_clip", max(map(len, clips)) + RATE)
    first, gap = BUNDLED / rows[0]["audio"], np.zeros(RATE // 2)
    soundfile.write(file := tmp_path / "long.wav", np.concatenate([clips[0], gap, clips[1], gap, clips[2]]), RATE)
    model = ("--ckpt", "gemma4-nano", "--dtype", "float32", "--audio", file)
    found = run("transcribe", *model, "--json").json
    whole, segments = load_audio(file, RATE, 1, 30 * RATE), found["segments"]
    sounds = [whole[round(each["start"] * RATE) : round(each["end"] * RATE)] for each in segments]
    assert [len(np.trim_zeros(each)) for each in sounds] == [len(np.trim_zeros(each)) for each in clips]
    nano = jaxmodels.load("gemma4-nano", dtype="float32")
    alone = [nano.generate(TRANSCRIPTION_PROMPT, audio=(each, RATE), temperature=0).text for each in sounds]
    assert ([each["text"] for each in segments], found["text"]) == (alone, " ".join(alone))
    assert found["segments"][-1]["end"] == soundfile.info(file).duration
    run("generate", *model, "--prompt", "Hi").assert_refused("`transcribe`")

    data = write_rows(tmp_path / "rows.jsonl", [{"audio": file, "answer": found["text"]}, rows[0] | {"audio": first}])
    scored = run("eval", *model[:4], "--task", "wer", "--data", data, "--out", out := tmp_path / "out.jsonl")
    assert "1 clips were longer" in scored.err
    assert [json.loads(line)["reply"] for line in out.read_text().splitlines()] == [found["text"], rows[0]["answer"]]
