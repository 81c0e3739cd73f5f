import dataclasses
import math
import sys

import click

from jaxmodels.cli.common import Common, common_flags, format_columns
from jaxmodels.errors import InputError
from jaxmodels.formats.tensor import compute_dtype
from jaxmodels.settings import split_names

# With Gemma 4 E2B's real statistics, float32 rounding alone grows to 5e-3. docs/verification.md has the measurement.
_TOLERANCES = {"float32": (1e-2, 1e-4), "bfloat16": (0.1, math.inf)}
"""For each dtype, the most that an error may be, and the most that it may jump to."""


@click.command()
@common_flags(dtype="Compute dtype.  [default: float32]")
@click.option("--parts", metavar="NAMES", help="Such as vision,audio.  [default: all that `inspect` lists]")
@click.option(
    "--tolerance",
    type=click.FloatRange(min=0),
    help="Of the relative error.  [default: 1e-2, or 1e-4 where it jumps tenfold; bfloat16: 0.1]",
)
@click.option("--reference-python", metavar="FILE", help="The Python of another environment that has transformers.")
def verify(common: Common, parts: str | None, tolerance: float | None, reference_python: str | None) -> None:
    """Compare a checkpoint's results here and in transformers, by default in float32. Exits with 1 if they differ."""
    from jaxmodels.verification import verify

    if common.quant not in (None, "clamp") or common.mesh or common.pmap:
        raise InputError("`verify` runs as transformers does, on one device. Leave out --quant, --mesh and --pmap.")
    if tolerance is not None and not math.isfinite(tolerance):
        raise InputError(f"--tolerance is {tolerance}, which decides nothing. Give a finite number.")
    checkpoint = common.open()
    dtype = compute_dtype(common.dtype or "float32")
    if tolerance is None:
        limit, jump_limit = _TOLERANCES[dtype.name]
    else:
        limit = tolerance
        jump_limit = math.inf
    part_names = split_names(parts) if parts else checkpoint.parts
    report = verify.verify(checkpoint, part_names, dtype, reference_python)
    divergences = {part: comparison.first_divergence(limit, jump_limit) for part, comparison in report.parts.items()}
    agrees = report.same_prompt is not False and not any(divergences.values())
    rows = [
        (part, divergences[part] or "none", str(len(comparison.layers)), f"{comparison.error:.1e}")
        for part, comparison in report.parts.items()
    ]
    lines = [format_columns([("part", "first divergence", "layers", "error"), *rows], left=2)]
    if report.same_prompt is not None:
        lines.append(f"The prompt's tokens {'are the same' if report.same_prompt else 'differ'}.")
    verdict = "agrees with" if agrees else "differs from"
    rule = f"{limit:g}, or {jump_limit:g} for a sudden error" if jump_limit < limit else f"{limit:g}"
    lines.append(f"{checkpoint.name} {verdict} transformers {report.transformers}, at a tolerance of {rule}.")
    result = dataclasses.asdict(report) | {"agrees": agrees, "tolerance": limit, "first_divergence": divergences}
    common.report(result, "\n".join(lines))
    if not agrees:
        sys.exit(1)
