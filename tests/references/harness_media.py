"""Run in the references' environment: scores tasks with pictures by `eval`, and by transformers' own processor."""

import contextlib
import functools
import json
import sys
from pathlib import Path

import lm_eval
import lm_eval.tasks
import tokenizers
import torch
from lm_eval.models.hf_vlms import HFMultimodalLM

from jaxmodels.cli import cli

job = json.loads(sys.argv[1])
folder, found = Path(job["folder"]), {}
lm_eval.tasks.TaskManager.__init__ = functools.partialmethod(lm_eval.tasks.TaskManager.__init__, include_defaults=False)


class Reference(HFMultimodalLM):
    def loglikelihood(self, requests, disable_tqdm=False):
        """The harness's back end scores only text, so this calls its processor and its model."""
        if len(requests[0].args) < 3:
            return super().loglikelihood(requests, disable_tqdm)
        return [self.score(*request.args) for request in requests]

    def score(self, context, ending, media):
        if not self.chat_applied:
            context = context.replace("<image>", self.image_token)
        first, whole = (
            self.processor(text=[text], images=[media["visual"]], return_tensors="pt")
            for text in (context.rstrip(), context + ending)
        )
        shared, ids = first["input_ids"].shape[1], whole["input_ids"][0]
        with torch.no_grad():
            logprobs = self.model(**whole).logits[0, shared - 1 : -1].log_softmax(-1)
        return float(logprobs.gather(1, ids[shared:, None]).sum()), bool((logprobs.argmax(-1) == ids[shared:]).all())


for name, (tasks, flags, with_template) in job["runs"].items():
    model = Reference(job["model"], dtype="float32", device="cpu", image_token_id=job["image_token_id"])
    model.processor.apply_chat_template = functools.partial(model.processor.apply_chat_template, enable_thinking=False)
    # A raw prompt starts with the BOS that Gemma expects, which this tokenizer's own file does not add.
    if not with_template and model.processor.tokenizer.bos_token:
        model.processor.tokenizer.add_bos_token = True
    if start := getattr(model.processor, "vision_start_token", None):
        # Qwen's processor leaves a picture's markers to the template, and a raw prompt needs them too.
        model.image_token = start + model.image_token + model.processor.vision_end_token
        # transformers splits words as the release does, whatever this tiny tokenizer's file says.
        own = tokenizers.Tokenizer.from_file(f"{job['model']}/tokenizer.json")
        model.processor.tokenizer.backend_tokenizer.pre_tokenizer = own.pre_tokenizer
    manager = lm_eval.tasks.TaskManager(include_path=folder)
    samples = {}
    for task in tasks:
        settings = {"apply_chat_template": task in with_template, "task_manager": manager}
        samples |= lm_eval.simple_evaluate(model, tasks=[task], **settings)["samples"]
    theirs = {task: [each["filtered_resps"] for each in samples[task]] for task in tasks}

    with contextlib.redirect_stdout(sys.stderr):
        where = (
            "--task",
            ",".join(tasks),
            "--task-folder",
            str(folder),
            "--out",
            str(out := folder.parent / "out.jsonl"),
        )
        cli(["eval", "--ckpt", job["model"], "--dtype", "float32", *where, *flags], standalone_mode=False)
    lines = [*map(json.loads, out.read_text().splitlines())]
    found[name] = {task: [each["filtered_resps"] for each in lines if each["data"] == task] for task in tasks}, theirs

(folder / "found.json").write_text(json.dumps(found))
