"""`predict` on a picture, a folder and a video, and what it writes."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from jaxmodels import InputError
from tests.heads.support import folder_of, tiny
from tests.support import FIXTURES, TALL, VIDEO, WIDE


@pytest.fixture
def predict(run):
    return lambda task, *flags: run("predict", "--ckpt", folder_of(task), "--dtype", "float32", *flags)


def test_each_box_is_one_person_of_a_coco_results_file(predict, tmp_path):
    out, people, drawn = (tmp_path / name for name in ("raw.npy", "people.json", "drawn.png"))
    flags = ("--box", "2,3,20,30", "--box", "-4,10,25,50", "--out", out, "--keypoints", people, "--draw", drawn)
    report = predict("pose", "--image", TALL, *flags, "--json").json
    alone = tiny("pose").predict(TALL, boxes=[-4, 10, 25, 50])
    second = json.loads(people.read_text())[1]
    assert (second["bbox"], second["category_id"], second["image_id"]) == ([-4, 10, 25, 50], 1, "tall.png")
    np.testing.assert_allclose(second["keypoints"], alone.keypoints.ravel(), atol=1e-3)
    assert np.shape(report["keypoints"]) == (2, 5, 3) and np.load(out).shape == (2, 32, 24, 5)
    assert Image.open(drawn).size == (32, 48) and Image.open(drawn).getpixel((2, 3)) == (255, 255, 255)


def test_without_a_box_the_picture_is_one_person(predict, tmp_path):
    report = predict("pose", "--image", TALL, "--out", tmp_path / "raw.npy", "--json").json
    np.testing.assert_allclose(report["keypoints"], tiny("pose").predict(TALL, boxes=[0, 0, 32, 48]).keypoints[0], 1e-3)
    assert np.load(tmp_path / "raw.npy").shape == (32, 24, 5)


def test_a_folder_takes_each_pictures_boxes_and_id_from_a_coco_file(predict, tmp_path):
    (folder := tmp_path / "pictures").mkdir()
    for name in ("a", "nobody", "unlisted", "resized"):
        shutil.copy(TALL, folder / f"{name}.png")
    coco = {
        "images": [{"id": 7, "file_name": "a.png"}, {"id": 8, "file_name": "nobody.png"}],
        "annotations": [{"image_id": 7, "category_id": kind, "bbox": [kind, 1, 20, 30]} for kind in (1, 2)],
        "categories": [{"id": 2, "name": "person"}, {"id": 1, "name": "dog"}],
    }
    coco["images"] += [{"id": 9, "file_name": "resized.png", "width": 64, "height": 96}]
    (boxes := tmp_path / "boxes.json").write_text(json.dumps(coco))
    outcome = predict("pose", "--image", folder, "--boxes", boxes, "--keypoints", tmp_path / "out")
    assert outcome.status == 2 and 'no entry "unlisted.png"' in outcome.err
    assert "labels are for one of 64 by 96" in outcome.err and not (tmp_path / "out/resized.json").exists()
    (person,) = json.loads((tmp_path / "out/a.json").read_text())
    assert (person["image_id"], person["category_id"], person["bbox"]) == (7, 2, [2, 1, 20, 30])
    assert json.loads((tmp_path / "out/nobody.json").read_text()) == []


def test_a_detectors_results_give_the_boxes_and_all_people_go_to_one_file(predict, tmp_path):
    (folder := tmp_path / "pictures").mkdir()
    for name in ("000139", "garden", "nobody"):
        shutil.copy(TALL, folder / f"{name}.png")
    found = [(139, 1), (139, 18), ("garden", "1"), (139.0, 1.0)]
    results = [{"image_id": id, "category_id": kind, "bbox": [x, 1, "20", 30]} for x, (id, kind) in enumerate(found)]
    (boxes := tmp_path / "boxes.json").write_text(json.dumps(results))
    out, drawn = tmp_path / "people.json", tmp_path / "drawn"
    outcome = predict("pose", "--image", folder, "--boxes", boxes, "--keypoints", out, "--draw", drawn)
    assert outcome.status == 0 and f"3 results to {drawn}, {out}" in outcome.out
    assert "category 1 is taken for people, which is 3 of 4" in outcome.err and "no box for nobody.png" in outcome.err
    people = json.loads(out.read_text())
    assert [(each["image_id"], each["bbox"][0]) for each in people] == [(139, 0), (139, 3), ("garden", 2)]
    predict("pose", "--image", TALL, "--boxes", boxes, "--keypoints", out).assert_refused("No `image_id`", "tall.png")


def test_a_detector_may_count_its_categories_from_zero(predict, tmp_path):
    results = [{"image_id": "tall", "category_id": kind, "bbox": [kind, 1, 20, 30]} for kind in (1, 0)]
    (boxes := tmp_path / "boxes.json").write_text(json.dumps(results))
    outcome = predict("pose", "--image", TALL, "--boxes", boxes, "--keypoints", out := tmp_path / "people.json")
    assert "category 0 is taken for people" in outcome.err
    assert [(each["category_id"], each["bbox"][0]) for each in json.loads(out.read_text())] == [(1, 0)]


def test_a_mask_of_nothing_gets_a_notice(predict, tmp_path):
    Image.new("L", (32, 48)).save(mask := tmp_path / "mask.png")
    assert "is all background" in predict("pointmap", "--image", TALL, "--mask", mask, "--ply", tmp_path / "a.ply").err


@pytest.mark.parametrize(
    ("box", "phrase"),
    [
        ("40,0,10,10", "outside the picture, which is 32 by 48"),
        ("-20,0,10,10", "outside the picture"),
        ("0.1,0.1,0.5,0.5", "in pixels"),
        ("nan,0,9,9", "lacks a number"),
        ("1,2,3", "x, y, width and height"),
        ("a,b,c,d", "only numbers"),
    ],
)
def test_a_bad_box(predict, tmp_path, box, phrase):
    predict("pose", "--image", TALL, "--box", box, "--out", tmp_path / "a.npy").assert_refused("tall.png", phrase)
    assert not any(tmp_path.iterdir())


def test_the_point_cloud_holds_the_masked_points_and_their_colours(predict, tmp_path):
    mask = np.zeros((48, 32), np.uint8)
    mask[5:9, 10:13] = 4
    Image.fromarray(mask).save(file := tmp_path / "mask.png")
    flags = ("--mask", file, "--ply", tmp_path / "cloud.ply", "--draw", tmp_path / "depth.png", "--json")
    found = tiny("pointmap").predict(TALL, mask=mask)
    assert predict("pointmap", "--image", TALL, *flags).json["scale"] == pytest.approx(found.scale)
    header, body = (tmp_path / "cloud.ply").read_bytes().split(b"end_header\n")
    assert b"format binary_little_endian 1.0\nelement vertex 12\nproperty float x\n" in header
    vertices = np.frombuffer(body, [("point", "<f4", 3), ("colour", "u1", 3)])
    np.testing.assert_allclose(vertices["point"], found.points[mask > 0], 1e-5)
    np.testing.assert_equal(vertices["colour"], np.asarray(Image.open(TALL).convert("RGB"))[mask > 0])
    depth = np.asarray(Image.open(tmp_path / "depth.png"))
    assert not depth[mask == 0].any() and depth[mask > 0][vertices["point"][:, 2].argmin()] == 255


def test_the_normal_map_and_the_cut_out():
    normal, matte = tiny("normal").predict(WIDE), tiny("matting").predict(WIDE)
    np.testing.assert_allclose(np.asarray(normal.draw()) / 127.5 - 1, normal.normals, atol=0.004)
    np.testing.assert_allclose(np.linalg.norm(normal.normals, axis=-1), 1, 1e-5)
    cut_out = np.asarray(matte.draw()) / 255
    np.testing.assert_allclose(cut_out[..., 3], matte.alpha, atol=0.002)
    shown = np.minimum(matte.foreground, matte.alpha[..., None])
    np.testing.assert_allclose(
        *(each[matte.alpha < 0.9] for each in (cut_out[..., :3] * cut_out[..., 3:], shown)), atol=0.005
    )
    opaque = replace(matte, alpha=np.ones_like(matte.alpha)).draw()
    np.testing.assert_equal(np.asarray(opaque)[..., :3], np.asarray(matte.picture))


def test_a_video_gives_a_file_for_each_frame_and_its_masks_serve_predict(run, predict, tmp_path):
    masks, out = tmp_path / "masks", tmp_path / "normals"
    assert run("segment", "--ckpt", FIXTURES / "sapiens2", "--video", VIDEO, "--out", masks).status == 0
    assert predict("normal", "--video", VIDEO, "--mask", masks, "--draw", out).status == 0
    with Image.open(VIDEO) as video:
        assert sorted(each.name for each in out.iterdir()) == [f"{each:06}.png" for each in range(video.n_frames)]
        video.seek(2)
        expected = tiny("normal").predict(video.convert("RGB"), mask=masks / "000002.png").draw()
    np.testing.assert_allclose(Image.open(out / "000002.png"), expected, atol=1)


@pytest.mark.parametrize(
    ("task", "flags", "phrase"),
    [
        ("pose", [], "Say what to write"),
        ("normal", ["--ply", "a.ply"], "--ply is for a pointmap model"),
        ("normal", ["--out", "a.npy", "--box", "1,1,9,9"], "--box is for a pose model"),
        ("normal", ["--out", "a.npy", "--mask", WIDE], "its picture is 32 by 48"),
        ("normal", ["--out", "a.npy", "--mask", "."], "must be a file for one picture"),
        ("pose", ["--out", "a.npy", "--boxes", "1,1,9,9"], "give --box 1,1,9,9"),
        ("matting", ["--draw", "a.jpg"], ".png or .webp"),
    ],
)
def test_what_a_head_cannot_do(predict, tmp_path, monkeypatch, task, flags, phrase):
    monkeypatch.chdir(tmp_path)
    predict(task, "--image", TALL, *flags).assert_refused(phrase)


def test_each_model_names_its_own_command(run, tmp_path):
    run("segment", "--ckpt", folder_of("pose"), "--image", TALL, "--out", tmp_path / "a.png").assert_refused("predict")
    flags = ("--image", TALL, "--out", tmp_path / "a.npy")
    run("predict", "--ckpt", FIXTURES / "sapiens2", *flags).assert_refused("segment")
    with pytest.raises(InputError, match="Boxes are for a pose model"):
        tiny("matting").predict(TALL, boxes=[0, 0, 9, 9])
