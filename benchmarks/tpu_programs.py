"""Compiles a recipe for TPU, and reports what its program spends on gathers and float32 products.

python -m benchmarks.tpu_programs RECIPE --ckpt MODEL
"""

import json
import math
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

_RESULT = re.compile(r"^\s*(?:ROOT )?%?([\w.-]+) = \(?(\w+)\[([\d,]*)\]")
_BYTES = {"f32": 4, "s32": 4, "u32": 4, "bf16": 2}


def _size(shape: str) -> int:
    return math.prod(int(side) for side in shape.split(",") if side)


def audit(program: str) -> dict[str, Any]:
    """Counts instructions as written, so one in a loop counts once. On a TPU, every product is a convolution."""
    products = Counter[str]()
    gathered = Counter[str]()
    channels = set[str | None]()
    for line in program.splitlines():
        if not (result := _RESULT.match(line)):
            continue
        if " convolution(" in line:
            # At the default precision, the matrix unit rounds any float32 operand to bfloat16.
            products["float32" if "highest" in line else "one pass"] += 1
        elif " all-gather(" in line and (channel := re.search(r"channel_id=\d+|$", line)[0]) not in channels:
            channels.add(channel or None)
            gathered[f"{result[2]}[{result[3]}]"] += _size(result[3]) * _BYTES.get(result[2], 1)
    return {"products": products, "gathered_bytes": gathered.total(), "largest_gathers": dict(gathered.most_common(6))}


def main(*arguments: str) -> None:
    with tempfile.TemporaryDirectory() as dump:
        flags = f"--xla_dump_to={dump} --xla_dump_hlo_as_text --xla_dump_hlo_module_re=jit_train"
        command = [str(Path(__file__).parents[1] / "tpu/recipe.sh"), "plan", *arguments, "--json"]
        done = subprocess.run(command, env=os.environ | {"XLA_FLAGS": flags}, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr[-3000:])
        program = max(Path(dump).glob("*after_optimizations.txt"), key=lambda file: file.stat().st_size).read_text()
    report = json.loads(done.stdout) | audit(program)
    print(json.dumps(report | {"involuntary_rematerialisations": done.stderr.count("nvoluntary full remat")}))


if __name__ == "__main__":
    main(*sys.argv[1:])
