"""The checks must fail on hardware that computes wrongly. tests/test_compiler_settings.py runs them all on a CPU."""

import json
import sys
from dataclasses import replace

import pytest

from jaxmodels.doctor import hardware, report
from jaxmodels.layers import backend


@pytest.mark.slow
def test_a_kernel_that_ignores_its_window_fails(monkeypatch):
    attend = backend.attend
    monkeypatch.setattr(
        backend, "attend", lambda *arrays, mask, scale: attend(*arrays, replace(mask, window=None), scale)
    )
    found = hardware.run_check("attention")
    assert not found.ok
    assert "over the limit" in found.detail


def test_attention_that_rounds_float32_to_bfloat16_fails(monkeypatch):
    attend, check = backend.attend, hardware._attention

    def rounding(*arrays, **options):
        return attend(*(each.astype("bfloat16").astype(each.dtype) for each in arrays), **options)

    def only_float32(label, *arguments, **options):
        return check(label, *arguments, **options) if "float32" in label else hardware.Measurement(label, 0, 0)

    monkeypatch.setattr(backend, "attend", rounding)
    monkeypatch.setattr(hardware, "_attention", only_float32)
    assert "over the limit of 0.001" in hardware.run_check("attention").detail


@pytest.mark.parametrize("error", [float("nan"), 1.0])
def test_a_wrong_result_fails(monkeypatch, error):
    monkeypatch.setitem(hardware.CHECKS, "any", lambda: [hardware.Measurement("bfloat16", error, 0.1)])
    assert not hardware.run_check("any").ok


def test_a_compilers_error_is_the_finding(monkeypatch):
    monkeypatch.setitem(hardware.CHECKS, "any", lambda: 1 / 0)
    assert hardware.run_check("any").detail == "ZeroDivisionError: division by zero"


@pytest.mark.parametrize(("ending", "finding"), [("kill -ABRT $$", "status -6"), ("exec sleep 60", "It hung")])
def test_a_crash_or_a_hang_is_laid_to_its_check_and_keeps_the_others(run, tmp_path, monkeypatch, ending, finding):
    passed = {"name": "llama", "ok": True, "detail": "fine"}
    events = [
        {"checks": 9},
        {"devices": [{"id": 0, "platform": "cpu", "kind": "cpu"}]},
        {"check": passed},
        {"begun": "attention"},
    ]
    (lines := tmp_path / "events").write_text("".join(f"{json.dumps(event)}\n" for event in events))
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nulimit -c 0\ncat "{lines}" >"$3"\n{ending}\n')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setattr(report, "_SECONDS_PER_CHECK", 2)
    outcome = run("doctor", "--json")
    *_, before, last = json.loads(outcome.out)["checks"]
    assert (outcome.status, before, last["name"], last["ok"]) == (1, passed, "attention", False)
    assert finding in last["detail"]
