"""What each release wrote still opens, and a program written against 34ba272 gives what it gave then."""

import json
import shutil
from pathlib import Path

import pytest

import jaxmodels
from tests.compatibility import user_program as program

RECORDED = Path(__file__).parent / "34ba272"
EXPECTED = json.loads((RECORDED / "expected.json").read_text())


def assert_kept(now, then, place="result"):
    """A mapping may have gained keys. Numbers may differ by what another compiler's rounding does."""
    if isinstance(then, dict):
        for key in then:
            assert key in now, f"{place} has lost {key}"
            assert_kept(now[key], then[key], f"{place}[{key!r}]")
    elif isinstance(then, list):
        assert len(now) == len(then), place
        for index, pair in enumerate(zip(now, then, strict=True)):
            assert_kept(*pair, f"{place}[{index}]")
    elif place.endswith("['required']"):
        assert now <= then, place
    else:
        assert now == (pytest.approx(then, rel=1e-4, abs=1e-5) if isinstance(then, float) else then), place


def unpacked(name, tmp_path, release=RECORDED):
    shutil.unpack_archive(release / f"{name}.zip", tmp_path / name)
    return tmp_path / name


@pytest.mark.parametrize("function", program.PROGRAMS, ids=lambda function: function.__name__)
def test_the_python_api_and_the_flags(function):
    assert_kept(function(), EXPECTED[function.__name__])


def test_the_commands_keep_their_json_keys(tmp_path):
    assert_kept(program.commands(tmp_path), EXPECTED["commands"])


@pytest.mark.parametrize("name", program.STORED_MODELS)
def test_a_checkpoint_opens_whole(name, tmp_path):
    assert_kept(program.stored_model(unpacked(name, tmp_path)), EXPECTED[name])


@pytest.mark.parametrize(
    ("release", "kind"), [*(("34ba272", kind) for kind in program.RUNS), ("14bf710", "chat"), ("14bf710", "misread")]
)
def test_a_half_done_run_opens_and_resumes_with_the_losses_of_an_unbroken_one(release, kind, tmp_path):
    folder = unpacked(kind, tmp_path, RECORDED.with_name(release))
    then = json.loads((RECORDED.with_name(release) / "expected.json").read_text())[kind]
    assert "vision" in jaxmodels.load(folder).parts
    run = program.finetune(kind, tmp_path, folder)
    assert (then["stopped_at"], run.step, run.finished) == (3, 6, True)
    assert_kept(run.losses, then["losses"][3:])
    logged = [json.loads(line)["loss"] for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert_kept(logged, then["losses"])


def test_a_half_done_file_of_replies_goes_on(tmp_path):
    before = Path(shutil.copy(RECORDED.with_name("14bf710") / "replies.jsonl", tmp_path)).read_text()
    for _ in range(2):
        program.replies(tmp_path)
    after = (tmp_path / "replies.jsonl").read_text()
    assert after.startswith(before)
    assert [json.loads(line)["index"] for line in after.splitlines()] == [0, 1, 2]
