"""Each setting is stated once, and reaches the flags, Python's keywords and the run's record from there."""

import inspect
from pathlib import Path

import numpy as np
import pytest

import jaxmodels
from jaxmodels import InputError
from jaxmodels.api.finetune import FinetuneKeywords
from jaxmodels.cli import cli
from jaxmodels.training.config.objectives import OBJECTIVE_CONFIGS
from jaxmodels.training.config.training import TrainingConfig

PYTHON_ONLY = {"loss", "optimizer", "callbacks"}


def test_every_setting_is_a_flag_and_a_keyword_that_an_editor_shows():
    named = inspect.signature(jaxmodels.finetune).parameters.keys() - {"checkpoint", "settings"}
    assert {"ckpt", *named, *FinetuneKeywords.__annotations__} == TrainingConfig.keywords()
    for command, absent in (("finetune", PYTHON_ONLY), ("plan", {*PYTHON_ONLY, "resume"})):
        assert TrainingConfig.keywords() - {flag.name for flag in cli.commands[command].params} == absent


def test_a_path_is_never_taken_for_a_hub_id(tmp_path):
    with pytest.raises(InputError, match="'outputs/run' does not exist"):
        jaxmodels.finetune(Path("outputs/run"), data="rows.jsonl", out=tmp_path, steps=1)


def test_an_interval_may_be_a_whole_float_or_infinite():
    assert TrainingConfig.of(steps=1, save_every=1e3).job.save_every == 1000
    assert TrainingConfig.of(steps=1, save_every=np.inf).job.save_every > 10**18


def test_an_unknown_keyword_is_a_type_error():
    with pytest.raises(TypeError, match="'lora_r'"):
        jaxmodels.finetune("no-such-model", data="rows.jsonl", out="run", steps=1, lora_r=8)


def test_the_record_has_the_flat_keys_of_a_run_folder():
    record = TrainingConfig.of(steps=9, objective="dpo", lora_rank=np.int64(4), lora_targets="v_proj,q_proj").recorded()
    expected = {
        **{"steps": 9, "epochs": None, "seed": 0, "validation_split": None},
        **{"train": (), "classes": (), "from_scratch": False, "dtype": "bfloat16", "quant": "clamp"},
        **{"lora_rank": 4, "lora_alpha": None, "lora_dropout": 0, "lora_targets": ("q_proj", "v_proj")},
        **{"adapts_only_named": True, "batch_size": 8, "sequence_length": None, "pack": True},
        **{"max_image_tokens": None, "images": None, "clips": None, "optimizer": None},
        **{"learning_rate": 2e-5, "schedule": "cosine", "warmup_steps": 0, "weight_decay": 0, "max_grad_norm": 1},
        **{"objective": "dpo", "beta": 0.1, "loss_type": "sigmoid", "load_balancing": None, "loss": None},
        **{"reward": (), "num_generations": None, "max_new_tokens": None, "temperature": None, "teacher": None},
        **{"palette": (), "class_weights": (), "dice": 0, "augment": (), "lpips": ()},
    }
    assert {key: record[key] for key in expected} == expected
    assert type(record["lora_rank"]) is int


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"steps": 0}, "--steps is 0. Give a whole number of at least 1."),
        ({"lora_rank": -1}, "--lora-rank is -1. Give a whole number of at least 0."),
        ({"lora_dropout": 1}, "--lora-dropout is 1. Give a share of at least 0 and below 1."),
        ({"keep": 0}, "--keep is 0. Give a whole number of at least 1."),
        ({"schedule": "step"}, "--schedule is 'step'. Give cosine, linear or constant."),
        ({"objective": "ppo"}, f"--objective is 'ppo'. Give one of {', '.join(OBJECTIVE_CONFIGS)}."),
        ({"objective": "grpo", "num_generations": 1}, "--num-generations is 1. Give a whole number of at least 2."),
        ({"profile": "4:3"}, "--profile is '4:3'. Give the first and the last step to trace, from 1, as in 10:12."),
    ],
)
def test_a_bad_value_is_refused_by_its_flag_before_the_model_is_opened(settings, message):
    with pytest.raises(InputError) as refusal:
        jaxmodels.finetune("no-such-model", data="rows.jsonl", out="run", **{"steps": 1} | settings)
    assert str(refusal.value) == message
