"""Class weights, the Dice term, augmentation, palettes, and the notice of classes that have no pixels."""

import json
import logging
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

import jaxmodels
from jaxmodels import InputError
from jaxmodels.data.batches.pictures import PictureBatch
from jaxmodels.data.examples.augmentation import AUGMENTATIONS, Augmenter
from jaxmodels.data.examples.palette import Palette
from jaxmodels.data.index import Index
from jaxmodels.inputs.pictures.masks import load_mask
from jaxmodels.models.sapiens2.config import BODY_PARTS
from jaxmodels.parallel.sharding import Devices
from jaxmodels.training.objectives.base import LossContext
from tests.support import error, folder_of, weights, write_shapes
from tests.training.rig import Rig, indexed, logged, objective, stop_at

CLASSES = ("background", "red", "blue")
COLOURS = {"Background": [0, 0, 0], "Red": "#FF0000", "blue": [0, 0, 255], "void": [224, 224, 192]}


def in_colour(folder):
    """Paints the masks of `write_shapes` by `COLOURS`, as RGB and as palette pictures by turns."""
    table = np.zeros((256, 3), np.uint8)
    table[[1, 2, 255]] = (255, 0, 0), (0, 0, 255), (224, 224, 192)
    for number, file in enumerate(sorted((folder / "masks").rglob("*.png"))):
        with Image.open(file) as mask:
            painted = Image.fromarray(table[np.asarray(mask)])
        (painted.quantize() if number % 2 else painted).save(file)
    return folder


def metas_loss(logits, labels, class_weights, background):
    """Returns the two terms for one picture."""
    odds = np.exp(logits[labels != 255].astype(np.float64))
    odds, known = odds / odds.sum(axis=1, keepdims=True), labels[labels != 255]
    cross_entropy = -(np.take(class_weights, known) * np.log(odds[np.arange(len(known)), known])).sum() / labels.size
    scores = [
        (2 * odds[known == each, each].sum() + 1e-3) / (np.square(odds[:, each]).sum() + (known == each).sum() + 1e-3)
        for each in {*known} - {background}
    ]
    return cross_entropy, 1 - np.mean(scores) if scores else 0


@pytest.mark.parametrize(("classes", "background"), [("a,Background,b,c", 1), ("a,b,c,d", None)])
def test_the_loss_is_metas(classes, background):
    made, rng = objective("sapiens2", classes=classes, class_weights="0.1,2,0,5", dice=0.5), np.random.default_rng(0)
    logits, labels = rng.normal(0, 2, (5, 6, 4, 4)).astype(np.float32), rng.integers(0, 4, (5, 6, 4), np.uint8)
    labels[0, :2], labels[1], labels[2, labels[2] == 3], labels[3:] = 255, 1, 0, 255
    batch = PictureBatch(logits, np.arange(5) < 4, labels)
    loss = jax.jit(lambda batch: made.loss(lambda pixels: pixels, batch, LossContext()))(batch)
    pairs = zip(logits[:4], labels[:4], strict=True)
    cross_entropy, dice = np.sum([metas_loss(*each, (0.1, 2, 0, 5), background) for each in pairs], axis=0)
    assert made.target_count(batch) == 4
    assert loss.metrics == pytest.approx({"cross_entropy": cross_entropy, "dice_loss": dice}, rel=1e-5)
    assert loss.total == pytest.approx(cross_entropy + 0.5 * dice, rel=1e-5)


@pytest.mark.slow
def test_the_gradients_do_not_depend_on_how_a_batch_is_split():
    rig = Rig("sapiens2", class_weights="LABEL_0=0.1,LABEL_1=3", dice=True, batch_size=4, train="head")
    rig.batch.labels[0, :20], rig.batch.labels[1], rig.batch.labels[3], rig.batch.real[3] = 255, 0, 255, False
    whole_loss, whole = rig.gradients(Devices.choose("data=1", False, 4))
    loss, split = rig.gradients(Devices.choose("fsdp=2", False, 2), accumulate=2)
    assert loss == pytest.approx(whole_loss, rel=1e-5)
    assert error(*(np.concatenate([each.ravel() for each in found.values()]) for found in (split, whole))) < 1e-4


@pytest.mark.slow
def test_a_run_with_every_option_resumes_exactly(run, monkeypatch, tmp_path):
    (palette := tmp_path / "palette.json").write_text(json.dumps(COLOURS))
    data = in_colour(write_shapes(tmp_path / "data", 3, 0))
    usual = ("finetune", "--ckpt", folder_of("sapiens2"), "--data", data, "--classes", ",".join(CLASSES), "--steps", 4)
    usual += ("--train", "head", "--batch-size", 2, "--mesh", "data=1", "--dtype", "float32")
    options = ("--augment", "--dice", "--class-weights", "red=3")
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert run(*usual, *options, "--palette", palette, "--out", whole).status == 0
    with monkeypatch.context() as patch:
        stop_at(patch, 2)
        assert run(*usual, *options, "--palette", palette, "--out", broken).status == 143
    assert len(logged(broken)) == 2
    moved = shutil.move(palette, tmp_path / "moved.json")
    run(*usual, *options[1:], "--palette", moved, "--out", broken).assert_refused("augment was ['crop'")
    assert run(*usual, *options, "--palette", moved, "--workers", 1, "--out", broken).status == 0
    for name in ("loss", "cross_entropy", "dice_loss", "gradient_norm"):
        assert [line[name] for line in logged(broken)] == [line[name] for line in logged(whole)]
    np.testing.assert_equal(*(weights(jaxmodels.load(each, dtype="float32")) for each in (whole, broken)))


def test_augmentation_is_new_in_each_epoch_and_spares_validation(tmp_path):
    plain, augmenting = (objective("sapiens2", classes=CLASSES, augment=each) for each in (False, True))
    dataset = indexed(augmenting, write_shapes(tmp_path, 1, 0))
    batch = augmenting.batch_source(dataset, 0).batch(range(8))
    assert len({each.tobytes() for each in batch.pixels}) == 8
    np.testing.assert_equal(augmenting.batch_source(dataset, 0).batch(range(8), [5, 2]).pixels, batch.pixels[[5, 2]])
    assert (augmenting.batch_source(dataset, 1).batch(range(8)).pixels != batch.pixels).any()
    np.testing.assert_equal(augmenting.validation_source(dataset).batch([0]), plain.batch_source(dataset, 0).batch([0]))


def test_a_mask_moves_with_its_picture():
    mask = np.zeros((96, 64), np.uint8)
    mask[10:60, 8:30] = 1
    picture = Image.fromarray(255 * mask).convert("RGB")
    augment = Augmenter(("crop", "blur", "noise", "rotate", "mirror"), (64, 96), CLASSES)
    for seed in range(40):
        changed, labels = augment(picture, mask, np.random.default_rng(seed))
        assert ((np.asarray(changed)[..., 1] > 127) == (labels == 1)).mean() > 0.96


def test_a_mirror_swaps_the_classes_that_meta_swaps():
    augment = Augmenter(("mirror",), (29, 1), BODY_PARTS)
    assert augment.twins == {each: each + 9 for each in range(5, 13)} | {each + 9: each for each in range(5, 13)}
    picture, mask = Image.new("RGB", (3, 1)), np.array([[5, 0, 255]])
    found = {tuple(augment(picture, mask, np.random.default_rng(seed))[1][0]) for seed in range(8)}
    assert found == {(5, 0, 255), (255, 0, 14)}


@pytest.mark.parametrize(
    ("settings", "name", "value"),
    [
        ({"class_weights": "meta", "classes": "Background,hair,LeftSock"}, "class_weights", (0.1, 2, 10)),
        ({"class_weights": "blue=2, Background=0.5"}, "class_weights", (0.5, 1, 2)),
        ({"class_weights": {"red": 0}}, "class_weights", (1, 0, 1)),
        ({"class_weights": np.arange(3)}, "class_weights", (0, 1, 2)),
        ({"dice": True}, "dice", 1),
        ({"augment": True}, "augment", AUGMENTATIONS),
        ({"augment": ["mirror", "crop"]}, "augment", ("crop", "mirror")),
    ],
)
def test_spellings_of_the_options(settings, name, value):
    assert getattr(objective("sapiens2", **{"classes": CLASSES} | settings).options, name) == value


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"class_weights": "meta"}, "red is none"),
        ({"class_weights": "1,2"}, "each of the 3 classes"),
        ({"class_weights": "red=-1"}, "None may be negative"),
        ({"class_weights": "red=2,blue"}, "pairs such as"),
        ({"class_weights": "0,0,0"}, "one must be above 0"),
        ({"class_weights": "green=2"}, "'green', which is no class"),
        ({"class_weights": "red=2,Red=3"}, "red twice"),
        ({"dice": float("nan")}, "--dice is nan"),
        ({"augment": "flip"}, "has no 'flip'"),
        ({"augment": "all", "classes": "background,left_hand"}, "leave the mirror out"),
        ({"palette": {"green": [0, 255, 0]}}, "the model lacks: green"),
        ({"palette": 3}, "or a dict"),
    ],
)
def test_bad_options_are_refused(settings, phrase):
    with pytest.raises(InputError, match=phrase):
        objective("sapiens2", **{"classes": CLASSES} | settings)


def test_other_models_refuse_the_options(run):
    with pytest.raises(InputError, match="--dice is for segmentation"):
        objective("llama", dice=True)
    run("eval", "--ckpt", folder_of("llama"), "--palette", __file__).assert_refused("--palette is for segmentation")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '{"sky": [0, 10, 255], "traffic light": "#FA0000"}'),
        ("a.json", '[{"name": "sky", "id": 7, "color": "#000aff"}, {"name": "traffic light", "color": [250, 0, 0]}]'),
        ("a.csv", "name,r,g,b\nsky, 0, 10, 255\ntraffic light, 250, 0, 0\n"),
        ("a.CSV", "\ufeffOur classes;\r\nColour;Name\r\n#000aff;sky\r\n;\r\n250,0,0;traffic light"),
        ("labelmap.txt", "# label:color_rgb:parts:actions\nsky:0,10,255::\n\ntraffic light:250,0,0:pole:\n"),
    ],
)
def test_a_palettes_formats(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    assert Palette.read(tmp_path / name).names == {"#000aff": "sky", "#fa0000": "traffic light"}


@pytest.mark.parametrize(
    ("name", "text", "phrase"),
    [
        ("a.json", '{"sky": [0.5, 0, 1]}', r"`sky`: the colour of 'sky' is \[0.5, 0, 1\]"),
        ("a.json", "[[0, 0, 0]]", "entry 1: the class has no name"),
        ("a.json", "3", "names no colours"),
        ("a.csv", "sky,0,0,255\nsea,0,0,9", "the header name,r,g,b"),
        ("a.csv", "name,r,g,b\nsky,0,0,256", "line 2: the colour of .*256"),
        ("a.txt", "sky 0 0 255", "lines such as cat:255,0,0"),
        ("a.txt", "sky:0,0,255\nsea:0,0,255", "line 2: sea has the colour of sky"),
    ],
)
def test_a_bad_palette_is_refused(name, text, phrase, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=phrase):
        Palette.read(tmp_path / name)


def test_a_colour_that_the_palette_lacks_is_named():
    mask, colours = Image.new("RGB", (3, 2), (1, 2, 255)), Palette.read(COLOURS).numbered(CLASSES)
    with pytest.raises(InputError, match=r"6 pixels of 1,2,255 \(#0102ff\), which the palette lacks"):
        load_mask(mask, mask.size, 3, colours)


def test_eval_scores_colour_masks_as_it_does_numbers(caplog, tmp_path):
    model, data = jaxmodels.load("sapiens2-nano", dtype="float32", mesh="data=1"), write_shapes(tmp_path, 2, 0)
    numbered = jaxmodels.evaluate(model, data=data)
    assert "The masks have no pixel of Upper_Clothing, Arm, Lower_Clothing, Shoe." in caplog.text
    palette = dict(zip(("background", "hair", "face", "void"), COLOURS.values(), strict=True))
    assert jaxmodels.evaluate(model, data=in_colour(data), palette=palette) == numbered


def test_classes_without_pixels_are_named(caplog, tmp_path):
    caplog.set_level(logging.WARNING)
    classes, data = "background,left_box,blue,right_box,green", write_shapes(tmp_path, 2, 0)
    plain, mirroring = (objective("sapiens2", classes=classes, augment=each) for each in (False, "mirror"))
    dataset = indexed(plain, data)
    dataset.index = Index.from_bytes(dataset.index.to_bytes())
    plain.batch_source(dataset, 0)
    assert "training masks have no pixel of right_box, green, which" in caplog.text
    mirroring.batch_source(dataset, 0)
    assert "training masks have no pixel of green, which" in caplog.text
    parts = dataset.split(0.5, 0)
    assert sorted(part.absent_classes(5) for part in parts) == [[1, 3, 4], [2, 3, 4]]
    plain.validation_source(parts[1])
    assert "validation masks have no pixel of" in caplog.text
