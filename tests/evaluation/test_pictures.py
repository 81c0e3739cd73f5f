import numpy as np
import pytest
from PIL import Image

from jaxmodels.metrics import psnr, ssim
from tests.support import folder_of, tiny, write_shapes


@pytest.fixture
def evaluate(run, tmp_path):
    write_shapes(tmp_path, 4, 0)
    return lambda family, *flags: run(
        "eval", "--ckpt", folder_of(family), "--data", tmp_path, "--dtype", "float32", *flags
    )


def values(outcome):
    return {name: metric["value"] for name, metric in outcome.json["metrics"].items()}


def test_psnr_and_ssim_are_those_of_scikit_image():
    rng = np.random.default_rng(0)
    first = rng.integers(0, 256, (40, 30, 3), np.uint8)
    second = (first // 2 + rng.integers(0, 90, first.shape)).astype(np.uint8)
    assert (psnr(first, second), ssim(first, second)) == pytest.approx((14.18928577, 0.71828351))


def test_iou_is_over_all_labelled_pixels_and_a_damaged_picture_is_reported(evaluate, tmp_path):
    (tmp_path / "images/red_box/0.png").write_bytes(b"damaged")
    files = sorted((tmp_path / "images").rglob("[123].png"))
    guess = np.stack([tiny("sapiens2").segment(file) for file in files])[:, :-1]
    truth = np.stack([Image.open(str(file).replace("images", "masks")) for file in files])[:, :-1]
    each = {
        f"iou_LABEL_{k}": np.sum((guess == k) & (truth == k)) / np.sum((guess == k) | (truth == k)) for k in range(5)
    }
    evaluate("sapiens2").assert_refused("red_box/0.png", "--skip-bad-rows")
    outcome = evaluate("sapiens2", "--json", "--skip-bad-rows")
    assert values(outcome) == pytest.approx(
        {"mean_iou": np.mean([*each.values()]), "pixel_accuracy": np.mean(guess == truth), **each}
    )
    assert outcome.json["skipped_rows"] == 1


def test_masks_in_black_and_white_are_refused(evaluate, tmp_path):
    for mask in (tmp_path / "masks").rglob("*.png"):
        Image.open(mask).point(lambda value: 255 * bool(value)).save(mask)
    evaluate("sapiens2").assert_refused("If white is a class, save it as 1")


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (np.zeros((32, 48), np.uint8), "is 48 by 32, and its picture is 32 by 48"),
        (np.full((48, 32), 5, np.uint8), "holds the label 5, and the model has 5 classes"),
        (np.full((48, 32, 3), (1, 2, 3), np.uint8), "is in colour"),
        (None, "has no mask"),
    ],
)
def test_a_mask_that_does_not_fit(evaluate, run, tmp_path, mask, message):
    (file := tmp_path / "masks/blue_box/3.png").unlink()
    if mask is not None:
        Image.fromarray(mask).save(file)
    evaluate("sapiens2").assert_refused("3.png", message)
    flags = ("--data", tmp_path, "--out", tmp_path / "run", "--steps", 1)
    run("finetune", "--ckpt", folder_of("sapiens2"), *flags).assert_refused("3.png", message)


def test_reconstruction_usage_and_zero_shot_accuracy(evaluate, tmp_path):
    model, files = tiny("unitok"), sorted((tmp_path / "images").rglob("*.png"))
    codes = np.hstack([model.encode(file) for file in files])
    errors = [
        model.decode(model.encode(file)) - model._runner.prepare_media("image", file).arrays[0][0] for file in files
    ]
    guesses = [next(iter(model.classify(file, ["blue box", "red box"]))) for file in files]
    found = values(evaluate("unitok", "--json"))
    assert found["psnr"] == pytest.approx(
        np.mean([-10 * np.log10(np.mean((each / 2) ** 2)) for each in errors]), abs=0.01
    )
    assert found["codebook_usage"] == np.mean([len(set(book)) for book in codes]) / 2048
    assert found["zero_shot_accuracy"] == np.mean(np.array(guesses) == ["blue box"] * 2 + ["red box"] * 2)
    evaluate("unitok", "--labels", "cat,dog").assert_refused("one of --labels")
