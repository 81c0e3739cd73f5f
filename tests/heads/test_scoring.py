"""Each head's metrics, and the labels that `eval` and `finetune` refuse."""

import json
from dataclasses import replace

import numpy as np
import pytest

import jaxmodels
from jaxmodels.checkpoint.read.opening import open_checkpoint
from jaxmodels.data.sources.opening import open_rows
from jaxmodels.heads import HEADS
from jaxmodels.heads.pose import Person
from jaxmodels.heads.prediction import Prediction
from jaxmodels.models.sapiens2.keypoints import KEYPOINTS
from tests.heads.support import folder_of, tiny, write_labelled
from tests.support import TALL, edit_json, write_rows

COCO_NAMES = [*KEYPOINTS[:9], "left_wrist", "right_wrist", *KEYPOINTS[9:15]]
WALL = np.dstack([*np.indices((48, 32))[::-1] / 288, np.ones((48, 32))])


def values(task, tmp_path, **labels):
    """Scores the tiny model against these labels of one picture."""
    for name, each in labels.items():
        np.save(tmp_path / f"{name}.npy", each)
    rows = write_rows(tmp_path / "rows.jsonl", [{"image": TALL, **{name: f"{name}.npy" for name in labels}}])
    result = jaxmodels.evaluate(tiny(task), data=rows)
    json.dumps(result)
    return {name: each["value"] for name, each in result["metrics"].items()}


def crowded_scenes():
    """Yields three overlapping people for each picture, with guesses that run from good to useless."""
    rng = np.random.default_rng(0)
    for picture in range(20):
        skeleton = rng.uniform(0, 100, (17, 2))
        for _ in range(3):
            points = skeleton + rng.normal(0, 5, (17, 2))
            guess = np.c_[points + rng.normal(0, rng.uniform(0.5, 9), (17, 2)), np.full(17, rng.random())]
            points[rng.random(17) < 0.2] = np.nan
            yield Person(np.array([0, 0, 100, 100]), points, rng.uniform(3000, 6000), picture), guess


def test_average_precision_is_that_of_pycocotools():
    task = HEADS["pose"](open_checkpoint(folder_of("pose")))
    task.config = replace(task.config, classes=tuple(COCO_NAMES))
    scores = [task.score(Prediction("pose", None, None, guess[None]), person) for person, guess in crowded_scenes()]
    # From COCOeval of pycocotools 2.0.11, on the same scenes.
    assert [task.metrics(scores)[name].value for name in ("ap", "ap_50", "ap_75")] == pytest.approx(
        [0.29002922, 0.68026811, 0.26954383]
    )


def test_angles_are_counted_inside_the_mask(tmp_path):
    normals = tiny("normal").predict(TALL).normals
    sideways = np.cross(normals, [1, 2, 3])
    degrees = np.repeat([4, 20, 90], [24, 8, 16])[:, None, None]
    turned = np.cos(np.radians(degrees)) * normals
    turned += np.sin(np.radians(degrees)) * sideways / np.linalg.norm(sideways, axis=-1, keepdims=True)
    found = values("normal", tmp_path, normal=turned, mask=np.broadcast_to(degrees[..., 0] < 90, (48, 32)))
    shares = {"within_5": 0.75, "within_11.25": 0.75, "within_22.5": 1, "within_30": 1}
    assert found == pytest.approx({"mean_angle": 8, "median_angle": 4, "rms_angle": 112**0.5, **shares}, abs=0.03)


def test_points_are_compared_at_the_focal_length_that_the_head_assumes(tmp_path):
    rows, columns = np.indices((48, 32))
    points = 2 * np.dstack([(columns - 16) / 100, (rows - 24) / 100, np.ones((48, 32))])
    guess, scale = tiny("pointmap").predict(TALL), 768 / (100 * 85 / 32)  # It is letterboxed to 85 by 128.
    errors = guess.points * guess.scale - points * scale
    found = values("pointmap", tmp_path, pointmap=points)
    assert found["mean_distance"] == pytest.approx(np.linalg.norm(errors, axis=-1).mean(), 1e-4)
    assert found["z_error"] == pytest.approx(abs(errors[..., 2]).mean(), 1e-4)
    assert found["scale_error"] == pytest.approx(abs(guess.scale / scale - 1), 1e-4)


def test_matting_errors(tmp_path):
    guess = tiny("matting").predict(TALL)
    found = values("matting", tmp_path, alpha=np.zeros((48, 32)))
    alpha = {"alpha_mae": guess.alpha.mean(), "alpha_mse": (guess.alpha**2).mean(), "sad": guess.alpha.sum() / 1000}
    assert found == pytest.approx({**alpha, "foreground_mae": guess.foreground.mean()}, 1e-4)


def test_a_normal_map_saved_as_a_picture_scores_as_its_floats_do(tmp_path):
    tiny("normal").predict(TALL).draw().save(tmp_path / "map.png")
    rows = write_rows(tmp_path / "rows.jsonl", [{"image": TALL, "normal": "map.png"}])
    assert jaxmodels.evaluate(tiny("normal"), data=rows)["metrics"]["mean_angle"]["value"] < 0.3


@pytest.mark.parametrize("command", ["eval", "finetune"])
@pytest.mark.parametrize(
    ("task", "kind", "labels", "phrase"),
    [
        ("normal", "normals", np.ones((3, 48, 32)), "numbers of shape [48, 32, 3 or 4]"),
        ("normal", "normals", np.tile([9.0, 0, 3], (48, 32, 1)), "not of unit length"),
        ("pointmap", "pointmaps", np.ones((48, 32)), "numbers of shape [48, 32, 3]"),
        ("pointmap", "pointmaps", np.random.default_rng(0).random((48, 32, 3)), "their pixels' rays"),
        ("pointmap", "pointmaps", WALL * [1, -1, 1], "y down"),
        ("pointmap", "pointmaps", WALL * [1, -1, -1], "behind the camera"),
        ("pointmap", "pointmaps", WALL * 1000, "Give metres"),
        ("matting", "alphas", np.ones((48, 32), np.uint8), "Save the person as white"),
        ("matting", "alphas", np.ones((24, 16)), "its picture is 32 by 48"),
        ("matting", "alphas", np.full((48, 32), 255.0), "Scale it to 0..1"),
    ],
)
def test_bad_maps(run, tmp_path, command, task, kind, labels, phrase):
    data = write_labelled(tmp_path / "data", 2, seed=0)
    np.save(data / kind / "blue_box/1.npy", labels)
    flags = ("--out", tmp_path / "run", "--steps", 1) if command == "finetune" else ()
    run(command, "--ckpt", folder_of(task), "--data", data, *flags).assert_refused("1.png", phrase)


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"bbox": [50, 60, 9, 9]}, "outside the picture"),
        ({"keypoints": [1, 2, 2]}, "for each of 5 keypoints"),
        ({"keypoints": [None, 5, 2] * 5}, "A visible keypoint has no finite place"),
        ({"keypoints": [0.5, 0.25, 2] * 5}, "Give them in pixels"),
        ({"image_id": 99}, "the id of one of `images`"),
    ],
)
def test_bad_people(run, tmp_path, change, phrase):
    def edit(coco):
        coco["categories"][0]["keypoints"] = list("abcde")
        for each in coco["annotations"]:
            each["keypoints"] = [5, 5, 2] * 5
        coco["annotations"][1].update(change)

    edit_json(file := write_labelled(tmp_path, 2, seed=0) / "people.json", edit)
    run("eval", "--ckpt", folder_of("pose"), "--data", file).assert_refused(phrase)


def test_a_picture_that_was_resized_after_it_was_labelled(run, tmp_path):
    edit_json(
        file := write_labelled(tmp_path, 2, seed=0) / "people.json",
        lambda coco: coco["images"][0].update(width=64, height=96),
    )
    run("eval", "--ckpt", folder_of("pose"), "--data", file).assert_refused("32 by 48", "for one of 64 by 96")


def test_transparent_normals_are_unknown_whatever_their_colour(tmp_path):
    picture = np.tile(np.uint8([128, 128, 255, 0]), (48, 32, 1))
    picture[:4, :, 3] = 255
    mask = picture[..., 3] > 0
    assert values("normal", tmp_path, normal=picture) == values("normal", tmp_path, normal=picture[..., :3], mask=mask)


def test_a_lost_mask_and_a_map_without_a_picture_are_named(run, tmp_path):
    data = write_labelled(tmp_path, 2, seed=0)
    (data / "masks/blue_box/1.png").rename(data / "masks/blue_box/other.png")
    notices = run("eval", "--ckpt", folder_of("normal"), "--data", data).err
    assert "no file for images/blue_box/1.png" in notices and "the name of masks/blue_box/other.png" in notices


def test_another_skeleton_is_told_how_to_get_a_head(run, tmp_path):
    file = write_labelled(tmp_path, 2, seed=0) / "people.json"
    cure = "--classes left_shoulder,right_shoulder,left_hip,right_hip"
    run(
        "finetune", "--ckpt", folder_of("pose"), "--data", file, "--out", tmp_path / "run", "--steps", 1
    ).assert_refused(cure)


def test_cocos_17_keypoints_are_found_among_the_308():
    task = HEADS["pose"](open_checkpoint(folder_of("pose")))
    task.config = replace(task.config, classes=KEYPOINTS)
    assert task._keypoint_indices(COCO_NAMES) == [*range(9), 62, 41, *range(9, 15)]
    assert task._keypoint_indices(["Right-Shoulder", "nose"]) == [6, 0]


def test_the_feet_and_hands_of_coco_wholebody_are_used(tmp_path):
    def points(count, x):
        return [value for number in range(count) for value in (x, number + 2, 2)]

    person = {"image_id": 1, "category_id": 1, "bbox": [0, 0, 32, 48], "keypoints": points(17, 5)}
    person |= {"foot_kpts": points(6, 6), "lefthand_kpts": points(21, 7), "righthand_kpts": points(21, 8)}
    person |= {"face_kpts": points(68, 9), "righthand_valid": False}
    coco = {
        "images": [{"id": 1, "file_name": str(TALL)}],
        "annotations": [person],
        "categories": [{"id": 1, "name": "person", "keypoints": COCO_NAMES}],
    }
    (tmp_path / "people.json").write_text(json.dumps(coco))
    task, (row,) = HEADS["pose"](open_checkpoint(folder_of("pose"))), open_rows(tmp_path / "people.json")
    task.config = replace(task.config, classes=KEYPOINTS)
    found = dict(zip(KEYPOINTS, task.labels(row, task.label_sources(row), (32, 48)).points.tolist(), strict=True))
    assert (found["left_big_toe"], found["right_heel"], found["left_thumb4"]) == ([6, 2], [6, 7], [7, 6])
    assert np.isnan(found["right_thumb4"]).all()


def test_a_fourth_channel_of_normals_must_be_a_plain_mask(tmp_path):
    normals, rows = tiny("normal").predict(TALL).normals, np.indices((48, 32))[0]
    assert values("normal", tmp_path, normal=np.dstack([normals, rows < 20]))["mean_angle"] < 0.1
    with pytest.raises(jaxmodels.InputError, match="may be depth"):
        values("normal", tmp_path, normal=np.dstack([normals, rows / 47]))
