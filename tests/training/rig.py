"""The pieces of a run on a tiny model, without its loop."""

import tempfile
from pathlib import Path

import jax
import numpy as np

from jaxmodels.files import cache_folder
from jaxmodels.inputs.prompt import user_turn
from jaxmodels.training.api import make_recipe
from jaxmodels.training.batches import Sequences
from jaxmodels.training.feeds import make_feed, open_corpus
from jaxmodels.training.finetune import _calibrated_ranges
from jaxmodels.training.program import Program
from jaxmodels.training.trainee import plan_trainee
from jaxmodels.weights.load import set_quant
from jaxmodels.weights.opening import open_checkpoint
from jaxmodels.weights.variables import ArraySource
from tests.support import CLIP, SQUARE, WIDE, folder_of, tiny, write_rows, write_shapes


def chat(question, answer, **media):
    return {"messages": [user_turn(question, **media), {"role": "assistant", "content": answer}]}


TEXT_ROWS = [chat(f"What follows {number}?", f"{number + 1}{'!' * number}") for number in range(12)]
MEDIA_ROWS = [chat("Both?", "Yes.", image=[SQUARE], audio=[CLIP]), chat("This?", "Wide.", image=[WIDE]), *TEXT_ROWS[:2]]


def usual_rows(parts):
    return MEDIA_ROWS if "audio" in parts else MEDIA_ROWS[1:] if "vision" in parts else TEXT_ROWS


def corpus(family, rows):
    with tempfile.TemporaryDirectory() as folder:
        return open_corpus(open_checkpoint(folder_of(family)), str(write_rows(Path(folder, "data.jsonl"), rows)))


class Rig:
    def __init__(self, family, rows=None, **settings):
        self.family, checkpoint = family, open_checkpoint(folder_of(family))
        _, recipe = make_recipe(checkpoint, **{"steps": 1, "dtype": "float32", "train": checkpoint.parts, **settings})
        if checkpoint.family.generates:
            data = corpus(family, rows or usual_rows(checkpoint.parts))
            feed = Sequences(data, recipe.sequence_length or int(data.lengths.max()), True, 0)
        else:
            data = open_corpus(checkpoint, str(write_shapes(Path(tempfile.mkdtemp(dir=cache_folder())), 8, 0)))
            feed = make_feed(checkpoint, recipe, data, 0)
        self.recipe, self.batch = recipe, feed.batch(range(recipe.batch_size))
        ranges = _calibrated_ranges(checkpoint, data, {}) if recipe.quant == "fake" else {}
        # Narrowed, so that they bite.
        ranges = {name: ArraySource(0.9 * source.read(np.float32)) for name, source in ranges.items()}
        self.trainee = plan_trainee(checkpoint, recipe, ranges)
        set_quant(self.trainee.module, recipe.quant, self.trainee.sources)
        for name in self.trainee.trained:
            if name.endswith("lora_b"):  # At its usual zero, the first factor would have no gradient.
                values = np.random.default_rng(0).normal(0, 0.05, self.trainee.sources[name].shape)
                self.trainee.sources[name] = ArraySource(values)

    @property
    def module(self):
        return tiny(self.family).module

    def program(self, devices, accumulate=1):
        return Program(self.trainee, self.recipe, devices, accumulate)

    def gradients(self, devices, accumulate=1, batch=None):
        program = self.program(devices, accumulate)
        arguments = program.load(program.abstract_state.weights), program.load(program.abstract_frozen)
        spread = program.spread(batch or self.batch)
        with devices.scope():
            return jax.device_get(program.compiled(program.step.gradients)(*arguments, spread))
