import json

import jax
import numpy as np
import pytest

import jaxmodels
from jaxmodels.inference.towers import run_frames
from jaxmodels.models.language_model import SoftTokens
from jaxmodels.training.program import Program
from jaxmodels.training.step import Metrics
from tests.support import (
    CLIP,
    FAMILIES,
    FIXTURES,
    SQUARE,
    TEXT_PROMPT,
    WIDE,
    edit_json,
    error,
    needs_references,
    run_reference,
    tiny,
    weights,
    write_rows,
)
from tests.training.rig import TEXT_ROWS, usual_rows

forward = jax.jit(lambda module, ids, soft: module(ids, soft=soft))


@pytest.fixture
def adapted(tmp_path, monkeypatch):
    """A run whose one step adds noise to every adapter, which shows a mistake better than training does."""

    def shake(self, state, *rest):
        rng = np.random.default_rng(0)
        shaken = {
            name: jax.device_put(np.asarray(each) + rng.normal(0, 0.03, each.shape).astype("f"), each.sharding)
            for name, each in state.weights.items()
        }
        return state._replace(weights=shaken), Metrics(1, 1, 1, 1, False)

    def adapted(base, family, **settings):
        monkeypatch.setattr(Program, "run", shake)
        data = write_rows(tmp_path / "rows.jsonl", usual_rows(tiny(family).parts))
        options = {"train": tiny(family).parts, "lora_rank": 3, "lora_alpha": 5, "mesh": "data=1", **settings}
        return jaxmodels.finetune(base, data=data, out=tmp_path / "run", steps=1, **options).out

    return adapted


@pytest.fixture
def export(run, tmp_path):
    def export(source, to):
        outcome = run("export", "--ckpt", source, "--to", to, "--out", tmp_path / to)
        assert outcome.status == 0, outcome.err
        return tmp_path / to, outcome.err

    return export


def logits(model):
    """On the prompt that references/logits.py uses."""
    media = {
        kind: each for kind, each in {"image": [SQUARE, WIDE], "audio": CLIP}.items() if kind in model._checkpoint.uses
    }
    prompt = model._prompt("What do they share?" if media else TEXT_PROMPT, request=media)
    ids, width = np.array([prompt.token_ids]), model.module.config.decoder.width
    soft = SoftTokens(
        np.zeros((*ids.shape, width), "f"), np.isin(np.arange(ids.size), prompt.slots)[None], prompt.shifts()[None, :-1]
    )
    for (_, slots), tokens in zip(prompt.placed_media(), run_frames(model.module, prompt.media), strict=True):
        soft.values[0, slots] = tokens[0]
    return np.asarray(forward(model.module, ids, soft)[0])


def load(folder, **options):
    return jaxmodels.load(folder, dtype="float32", **options)


def test_adapters_act_inside_ranges_that_bite_so_merged_equals_unmerged(adapted, export):
    folder = adapted(FIXTURES / "gemma4", "gemma4")
    unmerged = logits(load(folder))
    assert error(unmerged, logits(tiny("gemma4"))) > 0.05
    assert error(logits(load(export(folder, "safetensors")[0])), unmerged) < 1e-4


def test_only_the_targeted_tower_gets_adapters_and_nothing_else_moves(adapted):
    after = weights(load(adapted(FIXTURES / "gemma4", "gemma4", train="audio", lora_targets="lconv")))
    before, block = weights(tiny("gemma4")), "audio_encoder.conformer.stacked_layers.block"
    assert after.keys() - before.keys() == {
        f"{block}.lconv.linear_{end}.lora_{piece}" for end in ("start", "end") for piece in ("a", "b", "gain")
    }
    np.testing.assert_equal({name: after[name] for name in before}, before)


def test_an_adapter_on_an_int8_checkpoint(adapted, export, run, tmp_path):
    data = write_rows(tmp_path / "text.jsonl", TEXT_ROWS[:1])
    assert run("quantize", "--ckpt", FIXTURES / "llama", "--data", data, "--out", tmp_path / "int8").status == 0
    folder = adapted(tmp_path / "int8", "llama")
    assert weights(load(folder))["layer_0.mlp.linear.w"].dtype == np.int8
    assert error(logits(load(export(folder, "safetensors")[0])), logits(load(folder))) < 1e-3
    assert "PEFT will run this one without them" in export(folder, "peft")[1]


def test_stop_ids_from_every_file_and_the_template_are_kept(adapted, export, copy_of):
    edit_json((base := copy_of("llama")) / "generation_config.json", lambda values: values.update(eos_token_id=[9]))
    merged, _ = export(adapted(base, "llama"), "safetensors")
    assert json.loads((merged / "generation_config.json").read_text())["eos_token_id"] == [2, 9]
    assert load(merged)._prompt("Hi") == tiny("llama")._prompt("Hi")


def test_ranges_that_transformers_would_ignore_are_kept_with_a_warning(adapted, export):
    folder = adapted(FIXTURES / "gemma3n", "gemma3n", quant="fake", train="decoder")
    merged, notices = export(folder, "safetensors")
    assert "transformers will ignore this model's clip ranges" in notices
    trained, exported = (
        {name: each for name, each in weights(load(x)).items() if ".clip_" in name} for x in (folder, merged)
    )
    assert len(trained) > 100
    np.testing.assert_equal(exported, trained)


def test_peft_needs_adapters(run, tmp_path):
    run("export", "--ckpt", FIXTURES / "llama", "--to", "peft", "--out", tmp_path / "x").assert_refused(
        "no LoRA adapters"
    )


@needs_references
@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_and_peft_give_our_logits(adapted, export, tmp_path, family):
    folder = adapted(FIXTURES / family, family)
    jobs = [
        {"model": export(folder, "safetensors")[0], "out": tmp_path / "merged.npz"},
        {"model": FIXTURES / family, "adapter": export(folder, "peft")[0], "out": tmp_path / "adapted.npz"},
    ]
    run_reference("logits.py", jobs)
    ours = logits(load(folder))
    for job in jobs:
        assert error(np.load(job["out"])["logits"], ours) < 1e-4
