"""`finetune` on each head."""

import pytest

import jaxmodels
from tests.heads.support import CORNERS, TASKS, folder_of, write_labelled
from tests.support import swept

ERRORS = {"normal": "mean_angle", "pointmap": "mean_distance", "matting": "alpha_mae"}


@pytest.mark.slow
@pytest.mark.parametrize("task", swept(TASKS, but=["pose", "matting"]))
def test_fine_tuning_halves_the_error_on_held_out_pictures(tmp_path, task):
    file = "people.json" if task == "pose" else ""
    data, held_out = (write_labelled(tmp_path / str(count), count, seed=count) / file for count in (32, 8))
    settings = {"data": data, "batch_size": 2, "learning_rate": 2e-2, "dtype": "float32", "mesh": "data=1"}
    settings |= {"classes": CORNERS} if task == "pose" else {}

    def held_out_error(steps):
        run = jaxmodels.finetune(folder_of(task), out=tmp_path / f"run-{steps}", steps=steps, **settings)
        metrics = jaxmodels.evaluate(run.out, data=held_out)["metrics"]
        return 1 - metrics["mean_oks"]["value"] if task == "pose" else metrics[ERRORS[task]]["value"]

    before, after = held_out_error(1), held_out_error(100)
    assert after < before / 2
