import av
import numpy as np
import pytest

from jaxmodels import InputError
from jaxmodels.inputs.pictures.video import load_video
from tests.support import VIDEO, tiny


def test_a_gif_gives_the_chosen_frames_with_their_times():
    assert [time for time, _ in load_video(VIDEO, lambda times: [0, 3, len(times) - 1])] == [0, 1.5, 3]


def test_a_container_with_fewer_frames_than_wanted_gives_them_all(tmp_path):
    with av.open(path := tmp_path / "two.mp4", "w") as container:
        stream = container.add_stream("mpeg4", rate=4, width=48, height=32)
        for grey in (50, 200):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((32, 48, 3), grey, np.uint8))))
        container.mux(stream.encode())
    frames = [(time, np.mean(image)) for time, image in load_video(path, lambda times: range(len(times)))]
    np.testing.assert_allclose(frames, [(0, 50), (0.25, 200)], rtol=0.06)
    assert tiny("gemma4").embed(video=path).shape == (2 * 60, 32)


@pytest.mark.parametrize("content", [b"not a video", VIDEO.read_bytes()[:700]], ids=["foreign", "truncated"])
def test_an_undecodable_video_is_named(tmp_path, content):
    (path := tmp_path / "bad.gif").write_bytes(content)
    with pytest.raises(InputError, match=r"decode the video .*bad\.gif"):
        tiny("gemma4").embed(video=path)


def test_a_family_without_video_says_so():
    with pytest.raises(InputError, match="takes no video"):
        tiny("gemma3n").embed(video=VIDEO)


def write_noise(path, codec, **options):
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, rate=8, width=48, height=32)
        for pixels in np.random.default_rng(0).integers(0, 256, (40, 32, 48, 3), np.uint8):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())


def every_frame(path):
    return list(load_video(path, lambda times: range(len(times))))


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mkv", "mpeg4", {}),
        ("a.webm", "libvpx", {}),
        ("a.mp4", "mpeg4", {}),
        ("a.mp4", "mpeg4", {"movflags": "faststart"}),
        ("a.avi", "mpeg4", {}),
    ],
)
def test_a_video_that_is_cut_short_is_refused(tmp_path, name, codec, options):
    write_noise(path := tmp_path / name, codec, **options)
    assert len(every_frame(path)) == 40
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match=rf"{name} is cut short|Cannot decode the video .*{name}"):
        every_frame(path)


def test_a_recording_that_states_no_duration_is_read_whole(tmp_path):
    write_noise(path := tmp_path / "browser.webm", "libvpx", live="1")
    assert len(every_frame(path)) == 40
