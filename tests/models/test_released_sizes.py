"""The released sizes, built without allocating them."""

import math
from collections import Counter

import jax
import jax.numpy as jnp
import pytest

from jaxmodels.checkpoint.read.load import abstract_module
from jaxmodels.checkpoint.sources.catalogue import releases
from jaxmodels.layers.variables import named_variables
from jaxmodels.models import FAMILIES
from jaxmodels.models.gemma3n import GEMMA3N
from jaxmodels.settings import Settings

GEMMA3N_TOWERS = {"vision": 294_126_912 + 4_460_544, "audio": 681_348_640 + 3_345_408}


def released(name):
    settings = Settings.read(releases()[name].config)
    family = next(each for each in FAMILIES if settings.text("model_type") in each.model_types)
    return family, family.read_config(settings)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("gemma3n", {"decoder": 4_435_182_688, **GEMMA3N_TOWERS}),
        ("gemma3n-e4b", {"decoder": 6_835_235_568, **GEMMA3N_TOWERS}),
        ("gemma4", {"decoder": 4_628_569_379, "vision": 168_544_704, "audio": 307_184_384}),
        ("gemma4-e4b", {"decoder": 7_463_013_418, "vision": 169_331_136, "audio": 308_757_248}),
        ("smollm2", {"decoder": 134_515_008}),
        ("qwen3.5-0.8b", {"decoder": 752_393_024, "vision": 100_592_896}),
        ("qwen3.5-27b", {"decoder": 26_895_998_464, "vision": 460_730_096}),
        ("qwen3.5-122b-a10b", {"decoder": 122_111_526_912, "vision": 451_290_864}),
        ("sapiens2-pretrain-0.1b", {"vision": 113_993_472, "head": 9_054_173}),
        ("sapiens2-5b", {"vision": 5_066_902_976, "head": 22_685_661}),
        ("sapiens2-pose", {"vision": 395_450_368, "head": 30_226_996}),
        ("sapiens2-pose-1b", {"vision": 1_455_474_176, "head": 64_305_972}),
        ("sapiens2-normal-5b", {"vision": 5_066_902_976, "head": 249_455_299}),
        ("sapiens2-pointmap-0.8b", {"vision": 814_283_520, "head": 153_082_660}),
        ("sapiens2-matting", {"vision": 1_455_474_176, "head": 83_860_148}),
    ],
)
def test_module_and_table_have_the_references_parameters(name, parameters):
    family, config = released(name)
    links = [link for link in family.schemes["safetensors"].table(config) if not link.unused]
    variables = named_variables(abstract_module(family, config))
    assert {path: variable.shape for path, variable in variables.items()} == {
        link.variable: link.shape for link in links
    }
    counts = Counter()
    for link in links:
        counts[link.part] += 0 if link.variable.endswith("periods") else math.prod(link.stored_piece_shape)
    assert counts == parameters


@pytest.mark.parametrize(
    ("name", "owners", "sources"),
    [("gemma3n", 20, {18, 19}), ("gemma3n-e4b", 20, {18, 19}), ("gemma4", 15, {13, 14}), ("gemma4-e4b", 24, {22, 23})],
)
def test_sharing_layers_read_the_last_owner_of_their_type(name, owners, sources):
    specs = released(name)[1].decoder.attention
    assert {spec.kv_source for spec in specs[:owners]} == {None}
    assert {spec.kv_source for spec in specs[owners:]} == sources
    assert all(specs[spec.kv_source].window == spec.window for spec in specs[owners:])


def test_mobilenet_scans_its_84_blocks_in_few_runs():
    stages = released("gemma3n")[1].vision.tower.stages
    assert [[(len(run.blocks), run.repeats) for run in stage] for stage in stages] == [
        [(1, 1), (1, 2)],
        [(1, 1), (2, 2)],
        [(1, 1), (1, 7), (1, 1), (2, 14)],
        [(1, 1), (2, 19)],
    ]


def test_gemma3n_towers_fill_their_slots():
    module = abstract_module(*released("gemma3n"))
    pixels, mel = jnp.zeros((1, 768, 768, 3)), jnp.zeros((1, 3008, 128))
    assert jax.eval_shape(type(module).encode_image, module, pixels).shape == (1, 256, 2048)
    assert jax.eval_shape(type(module).encode_audio, module, mel, mel[..., 0] == 0).shape == (1, 188, 2048)


def test_gemma3n_audio_epsilons_are_not_those_of_the_gguf_metadata():
    # Recorded outputs are too coarse to tell 1e-5 from 1e-6.
    module = abstract_module(*released("gemma3n"))
    block = module.audio_encoder.conformer.stacked_layers.block
    norms = (block.final_ln, block.lconv.ln, block.lconv.conv_norm, module.embed_audio.soft_embedding_norm)
    assert {norm.eps for norm in norms} == {1e-6}
    assert module.audio_encoder.feature.norm_0.eps == 1e-3


def test_old_and_new_rope_spellings_agree():
    old = {"rope_theta": 5e5, "rope_local_base_freq": 2e4, "rope_scaling": None}
    new = {"rope_parameters": {"full_attention": {"rope_theta": 5e5}, "sliding_attention": {"rope_theta": 2e4}}}
    first, second = (
        GEMMA3N.read_config(Settings({"model_type": "gemma3n", "text_config": each})) for each in (old, new)
    )
    assert first == second
    assert [spec.rope_theta for spec in first.decoder.attention[3:5]] == [2e4, 5e5]
