import numpy as np
import pytest
from PIL import Image

from jaxmodels import InputError
from jaxmodels.inputs.pictures.image import load_image

RGB = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
GREY = RGB[..., 0]


def assert_loads_as(source, want):
    np.testing.assert_array_equal(load_image(source), want if want.ndim == 3 else np.stack([want] * 3, axis=-1))


@pytest.mark.parametrize(
    ("image", "suffix", "want"),
    [
        (Image.fromarray(RGB), "png", RGB),
        (Image.fromarray(GREY), "png", GREY),
        (Image.fromarray(RGB).quantize(64), "png", np.asarray(Image.fromarray(RGB).quantize(64).convert("RGB"))),
        (Image.fromarray(GREY.astype(np.uint16) * 257), "png", GREY),
        (Image.fromarray(RGB).convert("CMYK"), "tiff", RGB),
        (
            Image.fromarray(np.dstack([RGB, 255 * (GREY > 99).astype(np.uint8)])),
            "png",
            RGB | 255 * (RGB[..., :1] <= 99),
        ),
    ],
    ids=["rgb", "grey", "palette", "16-bit", "cmyk", "transparent"],
)
def test_every_mode_by_every_route(tmp_path, image, suffix, want):
    image.save(path := tmp_path / f"é picture.{suffix}")
    routes = [path, str(path), Image.open(path)] + [np.asarray(image)] * (image.mode not in ("P", "CMYK"))
    for source in routes:
        assert_loads_as(source, want)


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).save(path := tmp_path / "turned.png", exif=exif)
    assert_loads_as(path, RGB)
    assert_loads_as(Image.open(path), RGB)


def test_float_arrays_run_from_0_to_1():
    assert_loads_as(RGB / 255, RGB)
    with pytest.raises(InputError, match=r"Scale it to 0\.\.1"):
        load_image(RGB.astype(float))


def test_bad_images_are_named(tmp_path):
    Image.fromarray(np.tile(RGB, (9, 9, 1))).save(whole := tmp_path / "whole.jpg")
    (tmp_path / "cut.jpg").write_bytes(whole.read_bytes()[:900])
    (tmp_path / "text.png").write_text("not a picture")
    for name in ("cut.jpg", "text.png", "absent.png"):
        with pytest.raises(InputError, match=name):
            load_image(tmp_path / name)
    with pytest.raises(InputError, match="shape"):
        load_image(np.zeros((3, 20, 20)))


@pytest.mark.parametrize("scale", [1, 257])
def test_integers_of_no_stated_depth_are_scaled_by_their_range(tmp_path, scale):
    (image := Image.fromarray(GREY.astype(np.int32) * scale)).save(tmp_path / "grey.tiff")
    assert image.mode == "I"
    assert_loads_as(image, GREY)
    assert_loads_as(tmp_path / "grey.tiff", GREY)


def test_integers_beyond_16_bits_are_refused_not_clipped(tmp_path):
    Image.fromarray(GREY.astype(np.int32) * 1000).save(tmp_path / "deep.tiff")
    with pytest.raises(InputError, match=r"deep\.tiff runs from .* Scale it to 0\.\.65535"):
        load_image(tmp_path / "deep.tiff")
