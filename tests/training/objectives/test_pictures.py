"""Fine-tuning Sapiens2 and UniTok."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxmodels
from jaxmodels.parallel.sharding import Devices
from tests.support import TALL, error, folder_of, needs_references, run_reference, tiny, weights, write_shapes
from tests.training.rig import Rig


@pytest.fixture
def finetune(tmp_path):
    usual = {
        "data": write_shapes(tmp_path / "train", 32, 0),
        "out": tmp_path / "run",
        "dtype": "float32",
        "mesh": "data=1",
    }
    return lambda model, **settings: jaxmodels.finetune(model, **usual, **settings)


@pytest.fixture
def held_out(run, tmp_path):
    def held_out(model):
        flags = ("--data", write_shapes(tmp_path / "test", 16, 1), "--dtype", "float32", "--json")
        return {name: metric["value"] for name, metric in run("eval", "--ckpt", model, *flags).json["metrics"].items()}

    return held_out


def logits(folder):
    model = jaxmodels.load(folder, dtype="float32")
    return model._runner.segmentation_logits([model._runner.prepare_media("image", TALL)])[0]


@pytest.mark.slow
def test_sapiens2_learns_new_classes_and_exports_them(run, finetune, held_out, tmp_path):
    base = folder_of("sapiens2")
    before = held_out(base)["mean_iou"]
    out = finetune(base, classes="background,red,blue", steps=500, learning_rate=3e-3, batch_size=4).out
    after = held_out(out)
    assert before < 0.2 < 0.7 < after["mean_iou"], after
    assert {"iou_background", "iou_red", "iou_blue"} < after.keys()
    assert (
        run("export", "--ckpt", out, "--to", "safetensors", "--out", tmp_path / "export", "--dtype", "float32").status
        == 0
    )
    np.testing.assert_equal(logits(tmp_path / "export"), logits(out))


@pytest.mark.slow
def test_lora_on_a_bare_backbone_trains_a_new_head_in_full(run, copy_of, finetune, tmp_path):
    tensors = load_file((base := copy_of("sapiens2")) / "model.safetensors")
    save_file({name: each for name, each in tensors.items() if "head" not in name}, base / "model.safetensors")
    with pytest.raises(jaxmodels.InputError, match="with --classes"):
        finetune(base, steps=1)
    out = finetune(base, classes=["a", "b", "c"], steps=1, lora_rank=2, batch_size=1).out
    before, after = weights(tiny("sapiens2")), weights(jaxmodels.load(out, dtype="float32"))
    assert after["head.classifier.bias"].shape == (3,)
    assert after["head.classifier.bias"].all()
    assert all(np.array_equal(after[name], before[name]) for name in before if name.startswith("vision"))
    run("export", "--ckpt", out, "--to", "peft", "--out", tmp_path / "peft").assert_refused("new classes")


@pytest.mark.slow
def test_unitok_learns_to_rebuild_and_to_match_captions(finetune, held_out):
    before = held_out(folder_of("unitok"))
    after = held_out(finetune(folder_of("unitok"), steps=60, learning_rate=1e-3, batch_size=4).out)
    assert after["psnr"] > before["psnr"] + 3, (before, after)
    assert before["zero_shot_accuracy"] <= 0.6 < 0.9 <= after["zero_shot_accuracy"], (before, after)


@pytest.mark.slow
def test_unitoks_loss_is_the_sum_of_its_terms():
    rig, module = Rig("unitok", batch_size=3), tiny("unitok").module
    pixels, captions = rig.batch.pixels, rig.batch.captions
    captions[2] = 0
    pieces = module.quantizer.pieces(module.vision_encoder(pixels))
    codes = module.encode(pixels)
    errors = module.decoder(module._features(codes)) - pixels
    want = 0.2 * np.abs(errors).mean() + np.square(errors).mean()
    want += 1.25 * np.square(pieces - module.quantizer.look_up(codes)).mean()
    matches = np.exp(module.logit_scale[...]) * module.encode_image(pixels[:2]) @ module.encode_text(captions[:2]).T
    for side in (matches, matches.T):
        want += (np.log(np.exp(side).sum(axis=1)) - side.diagonal()).sum() / 2 / 3
    assert rig.gradients(Devices.choose("data=1", False, 3))[0] == pytest.approx(float(want), rel=1e-4)


@needs_references
def test_transformers_and_peft_give_our_sapiens2_logits(run, finetune, tmp_path):
    out = finetune(base := folder_of("sapiens2"), steps=3, lora_rank=2, learning_rate=0.02, batch_size=1).out
    for to in ("safetensors", "peft"):
        assert run("export", "--ckpt", out, "--to", to, "--out", tmp_path / to, "--dtype", "float32").status == 0
    jobs = [{"model": tmp_path / "safetensors"}, {"model": base, "adapter": tmp_path / "peft"}]
    run_reference("sapiens2.py", [job | {"image": TALL, "out": tmp_path / f"{i}.npz"} for i, job in enumerate(jobs)])
    assert error(logits(out), logits(base)) > 0.05
    for number in range(2):
        assert error(np.load(tmp_path / f"{number}.npz")["logits"], logits(out)) < 1e-4
