"""The bundled models, on the bundled suite, none of whose pictures or voices they were trained on."""

import itertools
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import jaxmodels
from jaxmodels.checkpoint.read.opening import open_checkpoint
from jaxmodels.checkpoint.sources.catalogue import releases
from jaxmodels.data.sources.opening import open_rows
from jaxmodels.evaluation.suite import BUNDLED
from tests.support import (
    CLIP,
    SQUARE,
    TEXT_PROMPT,
    WIDE,
    edit_json,
    error,
    needs_references,
    run_reference,
    swept,
    write_rows,
)

NANO = ["gemma3n-nano", "gemma4-nano"]


@pytest.mark.slow
@pytest.mark.parametrize("name", swept(NANO, but=["gemma4-nano"]))
def test_it_reads_and_hears_digits_and_not_their_prompts(run, tmp_path, name):
    assert sum(file.stat().st_size for file in releases()[name].folder.iterdir()) < 5e6
    metrics = run("eval", "--ckpt", name, "--json").json["metrics"]
    assert metrics["exact_match"]["value"] >= 0.9
    assert metrics["word_error_rate"]["value"] <= 0.1

    for file, kind in (("digits.jsonl", "image"), ("speech.jsonl", "audio")):
        rows = [row.values for row in open_rows(BUNDLED / file)][:9]
        swapped = [{**row, kind: BUNDLED / following[kind]} for row, following in itertools.pairwise(rows)]
        flags = ("--task", "exact-match", "--data", write_rows(tmp_path / file, swapped), "--json")
        assert run("eval", "--ckpt", name, *flags).json["metrics"]["exact_match"]["value"] <= 1 / 8


@pytest.mark.parametrize(("name", "metric", "least"), [("sapiens2-nano", "mean_iou", 0.9), ("unitok-nano", "psnr", 24)])
def test_the_picture_models_on_figures_that_they_were_not_trained_on(run, name, metric, least):
    assert run("eval", "--ckpt", name, "--data", BUNDLED / "figures", "--json").json["metrics"][metric]["value"] > least


def test_unitok_nano_classifies_with_its_own_tokenizer():
    model = jaxmodels.load("unitok-nano", dtype="float32", mesh="data=1")
    rows = [{"image": file, "label": "Person"} for file in (BUNDLED / "figures/images").iterdir()]
    digits = [row.values for row in open_rows(BUNDLED / "digits.jsonl")]
    digits = [{"image": BUNDLED / row["image"], "label": row["answer"]} for row in digits]
    samples = jaxmodels.evaluate(model, data=rows + digits)["samples"]
    correct = [each["guess"] == each["label"] for each in samples]
    assert all(correct[: len(rows)]) and np.mean(correct[len(rows) :]) > 0.5
    with pytest.raises(jaxmodels.InputError, match="has no word for cat, hot dog,"):
        model.classify(rows[0]["image"], ["a person", "cat", "hot dog"])


def test_the_heads_agree_with_the_figures_masks():
    picture, mask = BUNDLED / "figures/images/0.png", np.asarray(Image.open(BUNDLED / "figures/masks/0.png"))
    pose = jaxmodels.load("sapiens2-pose-nano").predict(picture)
    parts = {name: mask[round(y), round(x)] for name, (x, y, _) in zip(pose.names, pose.keypoints[0], strict=True)}
    assert (parts["nose"], parts["left_wrist"], parts["right_wrist"]) == (2, 4, 4)  # The face and the arms.
    assert np.mean((jaxmodels.load("sapiens2-matting-nano").predict(picture).alpha > 0.5) == (mask > 0)) > 0.97


def with_bare_settings(name, tmp_path):
    """A copy that says only what jaxmodels needs, as the model's first release and the runs on it do."""
    folder = shutil.copytree(releases()[name].folder, tmp_path / f"bare-{name}")
    image = {
        "gemma3n-nano": {"size": {"height": 32, "width": 32}, "resample": 2, "do_normalize": False},
        "gemma4-nano": {"max_soft_tokens": 4, "patch_size": 8, "pooling_kernel_size": 2},
    }[name]
    settings = {"image_processor": image, "feature_extractor": {"feature_size": 32}}
    (folder / "processor_config.json").write_text(json.dumps(settings))
    markers = [f"{role}_token" for role in ("boi", "image", "eoi", "boa", "audio", "eoa")]
    edit_json(folder / "tokenizer_config.json", lambda values: [values.pop(key) for key in markers])
    return folder


def media_for(name, tmp_path):
    """Those of references/logits.py. transformers cannot resize for gemma4-nano, so that is done here."""
    media = [("image", SQUARE), ("image", WIDE), ("audio", CLIP)]
    for number, size in enumerate([(32, 32), (32, 16)] if name == "gemma4-nano" else []):
        Image.open(media[number][1]).resize(size, Image.Resampling.BICUBIC).save(file := tmp_path / f"{number}.png")
        media[number] = "image", file
    return media


@pytest.mark.parametrize(("name", "limit"), [("gemma3n-nano", "timm needs"), ("gemma4-nano", "will not resize")])
def test_an_export_completes_bare_settings_to_the_bundled_ones_and_prepares_media_alike(run, tmp_path, name, limit):
    bare, out = with_bare_settings(name, tmp_path), tmp_path / "out"
    assert limit in run("export", "--ckpt", bare, "--to", "safetensors", "--out", out).err
    for file in ("processor_config.json", "tokenizer_config.json"):
        assert json.loads((out / file).read_text()) == json.loads((releases()[name].folder / file).read_text())
    assert json.loads((out / "tokenizer_config.json").read_text())["audio_token"] in ("<audio_soft_token>", "<|audio|>")
    before, after = (open_checkpoint(each).processor(["vision", "audio"]) for each in (bare, name))
    for kind, source in (("image", WIDE), ("audio", CLIP)):
        first, second = before.prepare(kind, source), after.prepare(kind, source)
        assert first.same_content(second) and first.expansion == second.expansion


def assert_same_inputs(theirs, model):
    prompt = model._runner.prompt("What do they share?", request={"image": [SQUARE, WIDE], "audio": CLIP})
    assert theirs["input_ids"][0].tolist() == list(prompt.token_ids)
    assert theirs["raw"].tolist() == model.tokenizer.encode(TEXT_PROMPT)
    mel, real = prompt.media[2].arrays
    assert error(theirs["input_features"][theirs["input_features_mask"].astype(bool)], mel[real]) < 1e-5
    for number, picture in enumerate(prompt.media[:2]):
        if "image_position_ids" in theirs:
            ours = by_position(*(each[0] for each in picture.arrays))
            pixels = by_position(theirs["pixel_values"][number], theirs["image_position_ids"][number])
        else:
            ours, pixels = picture.arrays[0][0], theirs["pixel_values"][number].transpose(1, 2, 0)
        np.testing.assert_allclose(pixels, ours, atol=1e-6)


def by_position(patches, positions):
    """Without the padding, and in one order."""
    order = np.lexsort(positions.T)
    return np.concatenate([patches, positions], axis=1)[order[positions[order, 0] >= 0]]


@needs_references
def test_autoprocessor_gives_our_tokens_and_inputs(run, tmp_path):
    folders = []
    for name in NANO:
        flags = ("--to", "safetensors", "--out", out := tmp_path / name)
        assert run("export", "--ckpt", with_bare_settings(name, tmp_path), *flags).status == 0
        folders += [(name, releases()[name].folder), (name, out)]
    jobs = [
        {"folder": folder, "media": media_for(name, tmp_path), "inputs_only": True, "out": tmp_path / f"{number}.npz"}
        for number, (name, folder) in enumerate(folders)
    ]
    run_reference("logits.py", jobs)
    for job, (name, _) in zip(jobs, folders, strict=True):
        assert_same_inputs(np.load(job["out"]), jaxmodels.load(name))
