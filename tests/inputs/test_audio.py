import io
import struct

import av
import numpy as np
import pytest
import soundfile

from jaxmodels import InputError
from jaxmodels.inputs.audio.loading import load_audio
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


NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, 48_000).astype(np.float32)


@pytest.mark.parametrize("kept", [0.4, 0.9])
@pytest.mark.parametrize("suffix", ["wav", "aiff", "au", "w64", "flac", "ogg", "mp3"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, suffix, kept):
    soundfile.write(path := tmp_path / f"clip.{suffix}", NOISE, 16_000)
    assert len(load_audio(path, 16_000, 1, 96_000)) == len(NOISE)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=rf"clip\.{suffix}.*(cut short|whole)"):
        load_audio(path, 16_000, 1, 96_000)


class Pipe(io.BytesIO):
    def seekable(self):
        return False


@pytest.mark.parametrize(
    ("form", "codec", "options"),
    [
        ("wav", "pcm_s16le", {}),
        ("flac", "flac", {}),
        ("ogg", "libopus", {}),
        ("mp3", "libmp3lame", {"flags": "+qscale", "global_quality": "236"}),
    ],
)
@pytest.mark.parametrize("loud_first", [True, False])
def test_a_file_that_ffmpeg_wrote_to_a_pipe_states_no_length_and_is_read_whole(
    tmp_path, form, codec, options, loud_first
):
    """Where the bit rate varies, a length guessed from the first frame is far too short or far too long."""
    sound = np.concatenate([NOISE, 0 * NOISE][:: 1 if loud_first else -1])
    with av.open(pipe := Pipe(), "w", form) as container:
        stream = container.add_stream(codec, 16_000, options, layout="mono")
        frame = av.AudioFrame.from_ndarray(sound[None], "flt", "mono")
        frame.sample_rate = 16_000
        container.mux([*stream.encode(frame), *stream.encode()])
    (path := tmp_path / f"piped.{form}").write_bytes(pipe.getvalue())
    assert len(load_audio(path, 16_000, 1, 200_000)) == pytest.approx(len(sound), abs=2000)


def recorded_as(file, form, codec):
    with av.open(file, "w", form, options={"movflags": "faststart"} if form == "ipod" else {}) as container:
        stream = container.add_stream(codec, 48_000, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.tile(tone(48_000), (2, 3)).astype(np.float32), "fltp", "stereo")
        frame.sample_rate, frame.pts = 48_000, 0
        container.mux([*stream.encode(frame), *stream.encode()])


@pytest.mark.parametrize(("name", "form", "codec"), [("a.m4a", "ipod", "aac"), ("a.webm", "webm", "libopus")])
def test_what_phones_and_browsers_record(tmp_path, name, form, codec):
    recorded_as(str(path := tmp_path / name), form, codec)
    for source in (path, path.read_bytes()):
        samples = load_audio(source, 16_000, 1, 64_000)
        assert len(samples) == pytest.approx(48_000, abs=400)
        assert error(samples[2000:14_000], tone(16_000)[2000:14_000]) < 0.05
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=r"cut short|whole"):
        load_audio(path, 16_000, 1, 64_000)


def test_a_browsers_recording_states_no_length():
    recorded_as(pipe := Pipe(), "webm", "libopus")
    assert len(load_audio(pipe.getvalue(), 16_000, 1, 64_000)) == pytest.approx(48_000, abs=400)


def test_a_wav_whose_sizes_count_its_header_is_whole(tmp_path):
    soundfile.write(path := tmp_path / "clip.wav", tone(16_000), 16_000)
    content = path.read_bytes()
    path.write_bytes(content[:40] + struct.pack("<I", len(content)) + content[44:])
    assert_is_the_tone(path, 1e-3)


def test_samples_at_another_scale_are_refused(tmp_path):
    soundfile.write(path := tmp_path / "loud.wav", loud := tone(16_000) * 32_768, 16_000, "FLOAT")
    for source in (path, (loud, 16_000)):
        with pytest.raises(InputError, match="divide by 32768"):
            load_audio(source, 16_000, 1, 32_000)
    with pytest.raises(InputError, match="Give it as int16"):
        load_audio((loud.astype(np.int32), 16_000), 16_000, 1, 32_000)
    assert load_audio((tone(16_000) * 2.4, 16_000), 16_000, 1, 32_000).max() == pytest.approx(1.2)


def test_an_ogg_file_of_several_streams_is_refused_and_not_read_short(tmp_path):
    for name in ("first.ogg", "second.ogg"):
        soundfile.write(tmp_path / name, tone(16_000), 16_000)
    chained = tmp_path / "chained.ogg"
    chained.write_bytes((tmp_path / "first.ogg").read_bytes() + (tmp_path / "second.ogg").read_bytes())
    with pytest.raises(InputError, match="several Ogg streams"):
        load_audio(chained, 16_000, 1, 48_000)
