"""Run in the references' environment: scores tasks by the harness's command line in both back ends, and by `eval`."""

import contextlib
import functools
import json
import sys
from pathlib import Path

import lm_eval.tasks
import numpy as np

from jaxmodels.cli import cli

job = json.loads(sys.argv[1])
folder, tasks = Path(job["folder"]), ",".join(job["tasks"])
# Indexing the harness's thousands of own tasks would take most of the time.
lm_eval.tasks.TaskManager.__init__ = functools.partialmethod(lm_eval.tasks.TaskManager.__init__, include_defaults=False)

for backend in ("jaxmodels", "hf"):
    # So short a window cuts the longest row.
    model = ("--model", backend, "--model_args", f"pretrained={job['model']},dtype=float32,max_length=48")
    where = ("--include_path", str(folder), "--output_path", str(folder / backend), "--log_samples")
    cli(["harness", "run", *model, "--tasks", tasks, "--device", "cpu", *where], standalone_mode=False)
    found = {}
    for task in job["tasks"]:
        (samples,) = (folder / backend).rglob(f"samples_{task}_*")
        answers = np.ravel([json.loads(line)["filtered_resps"] for line in samples.read_text().splitlines()]).tolist()
        found[task] = (
            answers if "reply" in task else [float({"True": 1, "False": 0}.get(each, each)) for each in answers]
        )
    (results,) = (folder / backend).rglob("results_*")
    found["acc_norm"] = json.loads(results.read_text())["results"]["local_choice"]["acc_norm,none"]
    (folder / f"{backend}.json").write_text(json.dumps(found))

with (folder / "command.json").open("w") as file, contextlib.redirect_stdout(file):
    flags = ("--task", tasks, "--task-folder", str(folder), "--window", "48", "--dtype", "float32", "--json")
    cli(["eval", "--ckpt", job["model"], *flags], standalone_mode=False)
