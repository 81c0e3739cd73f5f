"""From the processes' timings to medians, ratios and the table."""

import statistics
from typing import Any

from benchmarks.races import (
    ALLOWED,
    ALLOWED_SECONDS,
    MACHINE,
    OLDER,
    OLDER_TARGET,
    REAL_SLOTS,
    TOWERS,
    TOWERS_TARGET,
    TRANSFORMERS,
    Race,
    Row,
)

Summary = dict[str, dict[str, Any]]


def summarise(processes: list[dict[str, Any]]) -> Summary:
    """Each measure of one entrant, over all its rounds."""
    summary = {}
    for measure, earliest in processes[0]["timings"].items():
        seconds = [each for process in processes for each in process["timings"][measure]["seconds"]]
        median = statistics.median(seconds)
        summary[measure] = earliest | {
            "seconds": seconds,
            "median": median,
            "spread": (max(seconds) - min(seconds)) / median,
            "compile_seconds": max(earliest["first"] - median, 0),
            "peak_bytes": max(process["peak_bytes"] for process in processes),
            "versions": processes[0]["versions"],
        }
    return summary


def _rate(timing: dict[str, Any], unit: str) -> float:
    return timing[unit] / timing["median"]


def _best_rate(timing: dict[str, Any], unit: str) -> float:
    return timing[unit] / min(timing["seconds"])


def compare(name: str, race: Race, row: Row, entrants: dict[str, Summary], machine: Summary) -> dict[str, Any]:
    ours = entrants[row.ours][row.measure]
    job = race.job | race.variants.get(row.ours, {})
    result = {"race": name, "title": row.title, "rival": row.rival, "target": row.target, "ours": ours, "ratio": None}
    if "flops" in ours:
        result["share_of_products"] = _rate(ours, "flops") / _best_rate(machine[job["dtype"]], "flops")
        if peak := machine["memory"]["peak_flops"]:
            result["model_flops_utilisation"] = _rate(ours, "flops") / peak
    if "bytes" in ours:
        result["share_of_bandwidth"] = _rate(ours, "bytes") / _best_rate(machine["memory"], "bytes")
    if row.rival == MACHINE:
        # Median against median, as with any other rival.
        result["ratio"] = _rate(ours, "flops") / _rate(machine[job["dtype"]], "flops")
    elif row.rival == ALLOWED:
        result["ratio"] = ALLOWED_SECONDS / ours["median"]
    elif row.rival == REAL_SLOTS:
        result["ratio"] = ours["real_share"]
    elif row.rival in entrants:
        result["theirs"] = entrants[row.rival][row.measure]
        result["ratio"] = row.scale * result["theirs"]["median"] / ours["median"]
        if row.rival == TRANSFORMERS and (older := entrants.get(f"{OLDER} {row.ours}")):
            result |= {
                "older": older[row.measure],
                "older_ratio": result["theirs"]["median"] / older[row.measure]["median"],
            }
    return result


def time_of(timing: dict[str, Any] | None) -> str:
    if timing is None:
        return ""
    median = timing["median"]
    return f"{f'{median:.2f} s' if median >= 1 else f'{1e3 * median:.3g} ms'} ±{timing['spread'] / 2:.0%}"


def _verdict(ratio: float | None, target: float | None) -> tuple[str, str]:
    if ratio is None:
        return "not run", f"{target or ''}"
    return f"{ratio:.2f}", "" if target is None else f"{target}{'' if ratio >= target else ', short'}"


def _older(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}{'' if ratio >= OLDER_TARGET else ', short'}"


def table(results: list[dict[str, Any]], machine: Summary) -> str:
    shares = {"share_of_products": "products", "share_of_bandwidth": "bandwidth", "model_flops_utilisation": "MFU"}
    rows = [
        ("work", "ours", "rival", "theirs", "ratio", "target", "older jax", "share of", "peak GB", "compiling"),
        ("---",) * 10,
    ]
    for result in results:
        ours = result["ours"]
        theirs = result.get("theirs")
        rows.append(
            (
                *(result["title"], time_of(ours), result["rival"], time_of(theirs)),
                *_verdict(result["ratio"], result["target"]),
                _older(result.get("older_ratio")),
                ", ".join(f"{word} {result[key]:.0%}" for key, word in shares.items() if key in result),
                " / ".join(f"{each['peak_bytes'] / 1e9:.1f}" for each in (ours, theirs) if each),
                f"{ours['compile_seconds']:.0f} s",
            )
        )
    towers = [result["ratio"] for result in results if result["race"] in TOWERS and result["ratio"]]
    if len(towers) == len(TOWERS):
        verdict = _verdict(statistics.geometric_mean(towers), TOWERS_TARGET)
        rows.insert(2 + len(TOWERS), ("The six towers, geometric mean", "", "transformers", "", *verdict, *[""] * 4))
    rates = ", ".join(
        f"{_best_rate(each, 'flops') / 1e9:,.0f} in {name}" for name, each in machine.items() if "flops" in each
    )
    limits = f"Matrix products, GFLOP/s: {rates}. Memory: {_best_rate(machine['memory'], 'bytes') / 1e9:,.0f} GB/s."
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", limits])
