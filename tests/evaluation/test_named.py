import json

import pytest

from jaxmodels.data.sources.options import DataOptions
from jaxmodels.evaluation.named import NAMED_TASKS
from jaxmodels.evaluation.named.chartqa import ChartQa
from jaxmodels.evaluation.named.docvqa import DocVqa
from jaxmodels.evaluation.named.mmmu import chosen_option, states_answer
from jaxmodels.evaluation.named.selection import NamedTasks
from jaxmodels.evaluation.task import EvalOptions
from tests.checkpoint.sources import stand_in_hub
from tests.evaluation.made_up import (
    CHARTQA,
    DOCVQA,
    MMMU,
    fleurs_row,
    librispeech_row,
    mmmu_row,
    write_parquet,
    write_repository,
)
from tests.support import CLIP, FIXTURES, SQUARE, WIDE, needs_references, run_reference, tiny, write_rows

GEMMA = ("--ckpt", FIXTURES / "gemma3n", "--dtype", "float32")


def opened(name, data, limit=None, raw=False, **reading):
    return NamedTasks([name], [str(data)], DataOptions(**reading), EvalOptions(raw=raw), limit, None)._tasks


def scored(task, *replies):
    """Runs a task as if a model had given these replies."""
    task.replies = lambda runner: ((each, {"reply": text}) for each, text in zip(task.examples, replies, strict=True))
    return task.run(None)


def shown(task):
    names = {SQUARE.read_bytes(): "[square]", WIDE.read_bytes(): "[wide]", CLIP.read_bytes(): "[clip]"}
    contents = (example.messages[0]["content"] for example in task.examples)
    return ["".join(part.get("text") or names[part[part["type"]]] for part in content) for content in contents]


def test_mmmu_puts_each_picture_at_its_placeholder_and_scores_both_kinds_of_question(tmp_path, capsys):
    (task,) = opened("mmmu", write_parquet(tmp_path / "rows.parquet", MMMU)).values()
    choose = "Answer with the option's letter from the given choices directly."
    assert shown(task) == [
        f"[square] What's shown?\n\n(A) a box\n(B) the artist's dog\n\n{choose}",
        f"Which is like [wide]?\n\n\n(A) [square]\n(B) [wide]\n(C) Neither\n\n{choose}",
        "How fast is it in [wide]?\n\nAnswer the question using a single word or phrase.",
    ]
    result = scored(task, "B.", "I think (B)", "It is 3.43 feet a second")
    assert [sample["correct"] for sample in result.samples] == [False, True, True]
    assert [sample.get("guessed") for sample in scored(task, "Hmm", "C", "").samples] == [True, False, None]
    notices = capsys.readouterr().err
    assert "1 of 3 rows: A picture that neither" in notices and "1 of 3 replies name no option" in notices
    assert "is not used" not in notices


@pytest.mark.parametrize(
    ("reply", "is_right_for_the_authors"),
    [
        ("**B**", None),
        ("Answer: **B**", None),
        ("B. A red kite", False),
        ("Not (A). It is B", False),
        ("B) A red kite", False),
        ("The answer is B, since (A) and (C) fly lower.", False),
        ("(A) is wrong. A good guess is B", False),
        ("A. A crow: no\nB. A red kite: yes\nC. An owl: no\nSo the answer is $\\boxed{B}$", False),
        ("a red kite", None),
        ("b", None),
        ("I think (B)", True),
    ],
)
def test_mmmu_reads_a_reply_as_a_person_would_and_as_its_authors_do(tmp_path, reply, is_right_for_the_authors):
    row = mmmu_row("<image 1>", ["A crow", "A red kite", "An owl"], "B", SQUARE)
    (task,) = opened("mmmu", write_parquet(tmp_path / "rows.parquet", [row])).values()
    result = scored(task, reply)
    assert result.metrics["accuracy"].value == 1
    by_authors = result.metrics["accuracy_by_authors_rule"].value
    assert (None if result.samples[0]["guessed"] else by_authors) == is_right_for_the_authors


def test_docvqa_is_looked_for_where_it_now_is():
    assert NAMED_TASKS["docvqa"].hub_id == "lmms-lab-encoder/DocVQA"


def test_a_raw_mmmu_prompt_keeps_its_pictures_in_place(tmp_path):
    (task,) = opened("mmmu", write_parquet(tmp_path / "rows.parquet", MMMU[1:2]), raw=True).values()
    runner = tiny("gemma3n")._runner
    prompt = task.question(runner, task.rows[0], task.examples[0].messages)
    assert len(prompt.media) == 3
    assert "(B)" in runner.tokenizer.decode(prompt.token_ids[prompt.placeholders[7] : prompt.placeholders[8]])


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("B.", "B"),
        ("Not (C), but (A)", "A"),
        ("A or rather B", "B"),
        ("I would say that it is Red", "A"),
        ("red", None),
    ],
)
def test_the_option_that_a_reply_names(reply, letter):
    assert chosen_option(reply, ["red", "green", "blue"]) == letter


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        ("So x = 1,200.", "1200", True),
        ("0.333", "0.33", True),
        ("12", "2", False),
        ("a cat", "C", True),
        ("cat", "A", False),
    ],
)
def test_an_open_answer(reply, answer, right):
    assert states_answer(reply, [answer]) is right


@pytest.mark.parametrize(
    ("reply", "answer", "relaxed_exact_anywhere"),
    [
        ("Two bars.\nFinal Answer: Yes.", "yes", [1, 1, 1]),
        ("**Final Answer:** $1,040", "1000", [1, 0, 1]),
        ("Final Answer: 106", "100", [0, 0, 0]),
        ("Final Answer: 25%", "0.25", [1, 0, 1]),
        ("There are 14 bars", "14", [0, 0, 1]),
    ],
)
def test_chartqa_metrics(reply, answer, relaxed_exact_anywhere):
    assert [*ChartQa.scores(reply, [answer]).values()] == relaxed_exact_anywhere


@pytest.mark.parametrize(("reply", "anls"), [("SMITH\n", 1), ("Smyth", 0.8), ("a. sxxxx", 0.5), ("Jones", 0), ("", 0)])
def test_anls_takes_the_nearest_answer_and_nothing_under_a_half(reply, anls):
    assert DocVqa.scores(reply, ["A. Smith", "Smith"]) == {"anls": pytest.approx(anls)}


def test_chartqa_and_docvqa_read_their_columns(tmp_path, capsys):
    (chart,) = opened("chartqa", write_parquet(tmp_path / "chart.parquet", CHARTQA)).values()
    (page,) = opened("docvqa", write_parquet(tmp_path / "page.parquet", DOCVQA)).values()
    assert shown(chart)[0].startswith("[square]How many bars?\nAnalyze the image")
    assert shown(page) == ["[square]Who wrote it?\nAnswer the question using a single word or phrase."]
    assert scored(chart, "Final Answer: 14").metrics["relaxed_accuracy"].value == 1
    assert scored(page, "smith").metrics["anls"].value == 1
    assert "is not used" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "rows", "replies", "metric", "rate"),
    [
        (
            "librispeech",
            [librispeech_row("MISTER GREY WON'T PAY TWENTY ONE POUNDS"), librispeech_row("HMM")],
            ["Mr. Gray will not pay £21.", "Him."],
            "word_error_rate",
            1 / 6,
        ),
        ("fleurs", [fleurs_row("English", "the colour of two")], ["The color of 2."], "word_error_rate", 0),
        ("fleurs", [fleurs_row("German", "um zwei uhr grüßt er")], ["Zwei Uhr, grüßt er!"], "word_error_rate", 1 / 5),
        ("fleurs", [fleurs_row("Mandarin Chinese", "今 天 很 好")], ["今天不好。"], "character_error_rate", 1 / 4),
    ],
)
def test_speech_is_normalised_for_its_language(tmp_path, name, rows, replies, metric, rate):
    (task,) = opened(name, write_parquet(tmp_path / "rows.parquet", rows)).values()
    assert shown(task)[0] == "[clip]Please recognize the speech and only output the recognized content:"
    assert {key: each.value for key, each in scored(task, *replies).metrics.items()} == {metric: pytest.approx(rate)}


def test_the_subsets_and_splits_of_a_copy(tmp_path):
    def counts(*arguments, **reading):
        return {name: len(task.rows) for name, task in opened(*arguments, **reading).items()}

    row = librispeech_row("A WORD")
    copy = write_repository(tmp_path, {"clean": {"test": [row], "validation": [row] * 2}, "other": {"test": [row] * 3}})
    for _ in ("with its card", "without"):
        assert counts("librispeech", copy, limit=2) == {"librispeech/clean": 1, "librispeech/other": 2}
        assert counts("librispeech", copy, subset="clean", split="validation") == {"librispeech/clean": 2}
        (copy / "README.md").unlink(missing_ok=True)


def test_the_first_rows_of_mmmu_come_from_all_its_subjects(tmp_path):
    write_repository(tmp_path, {name: {"validation": MMMU, "test": MMMU[:1]} for name in ("Art", "Math")})
    (tmp_path / "README.md").unlink()
    places = [row.place.removeprefix(f"{tmp_path}/") for row in opened("mmmu", tmp_path, limit=3)["mmmu"].rows]
    file = "validation-00000-of-00001.parquet"
    assert places == [f"Art/{file}, row 1", f"Math/{file}, row 1", f"Art/{file}, row 2"]
    assert len(opened("mmmu", tmp_path, subset="Math")["mmmu/Math"].rows) == 3


def test_a_named_task_scores_the_reply_to_its_prompt(run, tmp_path):
    question = "Who wrote it?\nAnswer the question using a single word or phrase."
    reply = tiny("gemma3n").generate(question, image=SQUARE, temperature=0, max_new_tokens=12)
    file = write_rows(
        tmp_path / "rows.jsonl", [{"ask": "Who wrote it?", "image": SQUARE, "answers": [reply.text.strip()]}]
    )
    flags = ("--task", "docvqa", "--data", file, "--columns", "prompt=ask", "--max-new-tokens", 12, "--json")
    assert run("eval", *GEMMA, *flags).json["metrics"] == {
        "docvqa/anls": {"data": "docvqa", "value": 1, "stderr": None, "samples": 1}
    }


@pytest.mark.parametrize(
    ("name", "rows", "phrase"),
    [
        ("mmmu", [mmmu_row("<image 2>", ["a", "b"], "A", SQUARE)], "no picture in `image_2`"),
        ("mmmu", [mmmu_row("<image 1>", ["a", "b"], "?", SQUARE)], "--split that has answers"),
        ("mmmu", [mmmu_row("<image 1>", ["a", "b"], "C", SQUARE)], "the letter of an option"),
        ("mmmu", [mmmu_row("<image 1>", "['a', b", "A", SQUARE)], "`options` is"),
        ("docvqa", [DOCVQA[0] | {"answers": None}], "--split that has them"),
        ("librispeech", CHARTQA, "must be the transcript"),
        ("librispeech", [librispeech_row("HMM")], "no words"),
        ("fleurs", [librispeech_row("A WORD")], "does not say its language"),
        ("fleurs", [fleurs_row("German", "ja"), fleurs_row("Thai", "ja")], "Choose one with --subset"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_rows_are_refused_before_the_checkpoint_is_opened(run, tmp_path, name, rows, phrase):
    file = write_parquet(tmp_path / "rows.parquet", rows)
    run("eval", "--ckpt", tmp_path / "absent", "--task", name, "--data", file).assert_refused(phrase)


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (("--task", "mmmu"), "has no vision weights"),
        (("--task", "mmmu,fleurs", "--subset", "Art"), "describe one data set"),
        (("--task", "mmmu,hellaswag", "--split", "dev"), "does not reach"),
        (("--task", "mmmu,wer"), "cannot be one of several"),
        (("--task", "mmmu", "--apply-chat-template"), "are for the tasks of lm-evaluation-harness"),
        (("--task", "hellaswag", "--apply-chat-template", "--raw"), "Give one of the two"),
    ],
)
def test_what_does_not_go_with_a_named_task_is_refused_before_any_download(run, flags, phrase):
    run("eval", "--ckpt", FIXTURES / "llama", *flags).assert_refused(phrase)


@pytest.mark.slow
def test_without_data_each_task_reads_its_own_from_the_hub(tmp_path):
    subsets = {
        **{subject: {"validation": MMMU[1:2], "test": MMMU} for subject in NAMED_TASKS["mmmu"].subsets},
        "default": {"test": CHARTQA, "val": CHARTQA * 2},
        "DocVQA": {"validation": DOCVQA, "test": DOCVQA * 2},
        **{name: {"test": [librispeech_row("A WORD")]} for name in ("clean", "other")},
        "en_us": {"test": [fleurs_row("English", "a word")]},
    }
    command = [*stand_in_hub.COMMAND, "eval", *map(str, GEMMA), "--task", ",".join(NAMED_TASKS), "--json"]
    with stand_in_hub.serving(write_repository(tmp_path / "hub", subsets)) as hub:
        done = stand_in_hub.call([*command, "--max-new-tokens", "2"], stand_in_hub.environment(hub, tmp_path))
    assert done.returncode == 0, done.stderr
    assert {name: each["samples"] for name, each in json.loads(done.stdout)["metrics"].items()} == {
        "mmmu/accuracy": 30,
        "mmmu/accuracy_by_authors_rule": 30,
        **{f"chartqa/{name}": 1 for name in ("relaxed_accuracy", "exact_match", "anywhere_accuracy")},
        "docvqa/anls": 1,
        **{f"{name}/word_error_rate": 1 for name in ("librispeech/clean", "librispeech/other", "fleurs/en_us")},
    }
    fetched = [path for method, path, _ in hub.requests if method == "GET" and path.endswith(".parquet")]
    assert {"/".join(path.split("/")[2:4]) for path in fetched} == {each.hub_id for each in NAMED_TASKS.values()}
    assert not [path for path in fetched if "Art/test" in path]


@needs_references
def test_prompts_and_metrics_equal_those_of_the_harness_and_of_whisper(tmp_path):
    files = {
        name: write_parquet(tmp_path / f"{name}.parquet", rows) for name, rows in (("mmmu", MMMU), ("chartqa", CHARTQA))
    }
    run_reference("named_tasks.py", {**files, "out": tmp_path / "pairs.json"})
    for name, (ours, theirs) in json.loads((tmp_path / "pairs.json").read_text()).items():
        assert ours == theirs, name
        assert len({*map(str, theirs)}) > 1 or name.startswith("chartqa"), name
