"""What users run, compiled as they compile it. Optimising has miscompiled a sum, and crashed on a transposition."""

import json
import os
import platform
import subprocess
import sys

import pytest


@pytest.mark.compiler
def test_the_doctor_finds_every_family_kernel_and_step_sound():
    # Most laptops and Colab hosts lack AVX-512, and LLVM takes other paths for bfloat16 there.
    flags = "--xla_cpu_max_isa=AVX2" if platform.machine() == "x86_64" else ""
    environment = os.environ | {"XLA_FLAGS": flags, "JAX_NUM_CPU_DEVICES": "4"}
    done = subprocess.run(
        [sys.executable, "-m", "jaxmodels", "doctor", "--json"], env=environment, capture_output=True, text=True
    )
    checks = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
    # This run hides any accelerator from JAX, which is all that `devices` could find.
    assert [check for name, check in checks.items() if not check["ok"] and name != "devices"] == [], done.stderr
    assert checks.keys() >= {"gemma3n", "gemma4", "qwen3_5", "sapiens2", "unitok", "attention", "int8", "training"}
    assert "fsdp=2,tensor=2" in checks["training"]["detail"]
