import numpy as np
import pytest
import soundfile

from jaxmodels import InputError
from jaxmodels.inputs.audio import load_audio
from tests.support import MULTIMODAL, error, tiny


def tone(rate):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)


def assert_is_the_tone(source, tolerance):
    samples = load_audio(source, 16_000, 1, 32_000)
    assert samples.dtype == np.float32
    assert error(samples[2000:14_000], tone(16_000)[2000:14_000]) < tolerance


@pytest.mark.parametrize(
    ("name", "rate", "subtype", "tolerance"),
    [
        ("a.wav", 48_000, "PCM_16", 1e-3),
        ("a.wav", 8000, "PCM_16", 1e-3),
        ("a.WAV", 16_000, "PCM_24", 1e-6),
        ("a.wav", 16_000, "FLOAT", 1e-6),
        ("a.flac", 44_100, "PCM_16", 1e-3),
        ("a.mp3", 44_100, "MPEG_LAYER_III", 0.05),
    ],
)
def test_stereo_files_become_resampled_mono(tmp_path, name, rate, subtype, tolerance):
    soundfile.write(tmp_path / name, tone(rate)[:, None] * [0.5, 1.5], rate, subtype)
    assert_is_the_tone(tmp_path / name, tolerance)


def test_arrays():
    assert_is_the_tone((tone(22_050), 22_050), 1e-3)
    assert_is_the_tone(((tone(16_000) * 32_768).astype(np.int16), 16_000), 1e-3)
    with pytest.raises(InputError, match="sampling rate"):
        load_audio(tone(16_000), 16_000, 1, 32_000)
    with pytest.raises(InputError, match="NaN"):
        load_audio((np.full(99, np.nan), 16_000), 16_000, 1, 32_000)


@pytest.mark.parametrize("family", MULTIMODAL)
@pytest.mark.parametrize(("seconds", "cure"), [(0, "at least"), (0.01, "at least"), (31, "30 s"), (90, "30 s")])
def test_a_clip_of_the_wrong_length_is_refused_not_cut(tmp_path, family, seconds, cure):
    soundfile.write(path := tmp_path / "clip.wav", np.zeros(int(8000 * seconds)), 8000)
    with pytest.raises(InputError, match=rf"clip\.wav.*{cure}"):
        tiny(family).embed(audio=path)


def test_an_undecodable_clip_is_named(tmp_path):
    (path := tmp_path / "clip.wav").write_text("not sound")
    with pytest.raises(InputError, match=r"decode the clip .*clip\.wav"):
        load_audio(path, 16_000, 1, 32_000)
