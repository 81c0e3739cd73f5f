"""Run in the references' environment: writes our prompts and scores beside the harness's and Whisper's own."""

import json
import random
import sys
from pathlib import Path
from unittest import mock

import datasets
import lm_eval.tasks
import yaml
from lm_eval.tasks.chartqa import utils as chartqa
from lm_eval.tasks.mmmu import utils as mmmu
from lm_eval.utils import apply_template
from transformers.models.whisper.english_normalizer import BasicTextNormalizer, EnglishTextNormalizer
from whisper_normalizer.english import EnglishSpellingNormalizer

from jaxmodels.data.sources.opening import open_rows
from jaxmodels.data.sources.options import DataOptions
from jaxmodels.evaluation.named import NAMED_TASKS
from jaxmodels.evaluation.named.chartqa import ChartQa
from jaxmodels.evaluation.named.mmmu import chosen_option, states_answer
from jaxmodels.evaluation.named.selection import NamedTasks
from jaxmodels.evaluation.named.speech import Fleurs
from jaxmodels.evaluation.task import EvalOptions
from jaxmodels.inputs.pictures.image import load_image

job, pairs, rng = json.loads(sys.argv[1]), {}, random.Random(0)
TASKS = Path(lm_eval.tasks.__file__).parent


def config(file):
    return yaml.load((TASKS / file).read_text(), yaml.BaseLoader)


def replies(pieces, count=20_000):
    gaps = ["", " ", " ", " ", "\n"]
    return ["".join(rng.choice(pieces) + rng.choice(gaps) for _ in range(rng.randint(1, 8))) for _ in range(count)]


def our_prompts(name):
    (task,) = NamedTasks([name], [job[name]], DataOptions(), EvalOptions(), None, None)._tasks.values()
    for example in task.examples:
        parts = example.messages[0]["content"]
        sizes = [load_image(part["image"]).size for part in parts if "image" in part]
        yield "".join(part.get("text", "<image>") for part in parts), sizes


for name, file, split in (("mmmu", "mmmu/_template_yaml", "validation"), ("chartqa", "chartqa/chartqa.yaml", "test")):
    ours, theirs = NAMED_TASKS[name], config(file)
    pairs[f"{name} data"] = (
        [ours.hub_id, ours.split, ours.max_new_tokens],
        [theirs["dataset_path"], theirs[f"{split}_split"], int(theirs["generation_kwargs"]["max_gen_toks"])],
    )
subjects = sorted(config(file)["dataset_name"] for file in TASKS.glob("mmmu/mmmu_*.yaml"))
pairs["mmmu subjects"] = NAMED_TASKS["mmmu"].subsets, subjects

docs = datasets.Dataset.from_parquet(job["mmmu"])
prompts = [(mmmu.doc_to_text(doc), [each.size for each in mmmu.doc_to_image(doc)]) for doc in docs]
pairs["mmmu prompts"] = [*our_prompts("mmmu")], prompts
docs, template = datasets.Dataset.from_parquet(job["chartqa"]), config("chartqa/chartqa.yaml")["doc_to_text"]
prompts = [(apply_template(template, doc), [doc["image"].size]) for doc in docs]
pairs["chartqa prompts"] = [*our_prompts("chartqa")], prompts

options = {"A": "red", "B": "dark red", "C": "Blue", "D": "4"}
texts = replies([*"ABCDE.,:'!", "(A)", "(B)", "(D)", "the answer is", "Red", "dark", "blue", "4", "not"])
with mock.patch.object(mmmu.random, "choice", return_value=None):
    theirs = [mmmu.parse_multi_choice_response(text, [*options], options) for text in texts]
pairs["mmmu options"] = [chosen_option(text, [*options.values()]) for text in texts], theirs

numbers = ["1,200", "1200", "3.429", "3.43", "-5", "5", ".5", "0.5", "1e3", "1000", "24/7", "0"]
texts = replies([*numbers, *".,=:x", "So", "is", "the answer", "could be", "final result", "Tampa", "B"])
cases = [(text, rng.sample([*numbers, "tampa", "B", "x = 5"], rng.randint(1, 2))) for text in texts]
theirs = [mmmu.eval_open(answers, mmmu.parse_open_response(text)) for text, answers in cases]
pairs["mmmu open questions"] = [states_answer(*case) for case in cases], theirs

answers = [*numbers, "50%", "52", "1,210", "Yes", "no", "B", "'New York'", "New York", "U.S.", "$5"]
texts = replies([*answers, *'.%"', "**", "(", "is", *["Final Answer:"] * 6, "**Answer**:", "FINAL ANSWER:"])
cases = [(text, rng.choice([each for each in answers if each in text] or answers)) for text in texts]
metrics = (chartqa.relaxed_accuracy, chartqa.exact_match, chartqa.anywhere_accuracy)
theirs = [{key: value for each in metrics for key, value in each([answer], [text]).items()} for text, answer in cases]
pairs["scores of chartqa"] = [ChartQa.scores(text, [answer]) for text, answer in cases], theirs

words = (
    "Mr. won't it's kinda the cause colour twenty one hundred and a half dollars 3.50 1,000 % um (aside) Grüße 天 ที่ ,"
)
texts = replies(words.split(), 2000)
for language, theirs in (
    # transformers takes its list of spellings from a model's files.
    ("English", EnglishTextNormalizer(EnglishSpellingNormalizer().mapping)),
    ("German", BasicTextNormalizer()),
    ("Thai", BasicTextNormalizer(split_letters=True)),
):
    task = Fleurs(open_rows([{"audio": b"clip", "text": "word", "language": language}]), EvalOptions())
    pairs[f"{language} words"] = [*map(task.words, texts)], [theirs(text).split() for text in texts]

Path(job["out"]).write_text(json.dumps(pairs))
