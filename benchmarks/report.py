"""Turns saved results into tables: `python -m benchmarks.report RESULTS.json`.

With --publish it keeps them in benchmarks/results, and rewrites the plots there and whatever stands
between `<!-- cpu NAME -->` and `<!-- end -->` in the docs. With no file, it uses those kept. It
takes the training benchmark's results too.
"""

import argparse
import json
import re
import textwrap
from pathlib import Path

from benchmarks import tables, targets
from benchmarks.tables import Results, eager
from benchmarks.training import tables as training
from benchmarks.workloads import ODD, TINY

ROOT = Path(__file__).resolve().parents[1]
KEPT = Path("benchmarks", "results")
PAGES = ("README.md", "docs/benchmarks.md", "docs/training.md")
_NO_GPU = "**There are no GPU figures: nothing has been measured on one.**"


def table(timings: list[tables.Row]) -> str:
    return tables.times({}, timings)


def summary(results: Results) -> str:
    """Everything that was measured."""
    if "training" in results:
        return "\n\n".join(training.of(results).values())
    rows = [row for row in results["timings"] if not row.get("graphed")]
    graphed = [row for row in results["timings"] if row.get("graphed")]
    parts = {
        "Wall time, and each baseline's over it": tables.times(results, rows),
        "Device time": tables.times(results, rows, "device_ms"),
        "Replayed as a graph": tables.times(results, graphed),
        "Peak memory": tables.memory(rows),
        "Growth, for the same amount of work": tables.scaling(results),
        "First call": tables.first_calls(results),
        "Ceilings": tables.ceilings(results),
        "Targets": targets.table(results) if results.get("ceilings") else "",
    }
    return "\n\n".join(f"{title}:\n\n{text}" for title, text in parts.items() if text)


def dumps(results: Results) -> str:
    """JSON with a line for each result, so that two runs can be compared by eye."""

    def dump(value: object) -> str:
        if isinstance(value, list) and value:
            return "[\n" + ",\n".join(json.dumps(row) for row in value) + "\n]"
        return json.dumps(value, indent=1)

    return "{\n" + ",\n".join(f'"{key}": {dump(value)}' for key, value in results.items()) + "\n}\n"


def blocks(cpu: Results, gpu: Results | None) -> dict[str, str]:
    """The parts of the docs that come from results."""
    found = {
        "cpu machine": _machine(cpu),
        "cpu headline": _headline(cpu),
        "cpu targets": targets.table(cpu),
        "cpu ceilings": tables.ceilings(cpu),
        "cpu workloads": tables.times(cpu, eager(cpu)),
        "cpu odd": tables.times(cpu, eager(cpu, ODD + TINY)),
        "cpu memory": tables.memory(eager(cpu, [row["workload"] for row in cpu["timings"]])),
        "cpu scaling": tables.scaling(cpu),
        "gpu all": _NO_GPU,
    }
    if gpu:
        plots = [f"![{name}](../{KEPT.as_posix()}/gpu-{name}.png)" for name in _plots(gpu)]
        found["gpu all"] = "\n\n".join([_machine(gpu), summary(gpu), *plots])
    return found


def pages(root: Path = ROOT) -> dict[Path, str]:
    """What each page should say, by the kept results."""
    found = blocks(_kept(root, "cpu") or {}, _kept(root, "gpu"))
    if kept := _kept(root, "cpu-training"):
        found |= {f"cpu {kind}": table for kind, table in training.of(kept).items()}
        found["cpu trainer"] = _machine(kept)
    kept = _kept(root, "gpu-training")
    found["gpu training"] = f"{_machine(kept)}\n\n{summary(kept)}" if kept else _NO_GPU
    marked = re.compile(r"<!-- ([cg]pu \w+) -->\n.*?<!-- end -->", re.S)

    def fill(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n\n{found[match[1]]}\n\n<!-- end -->"

    return {root / page: marked.sub(fill, (root / page).read_text("utf-8")) for page in PAGES}


def publish(results: Results | None, root: Path = ROOT) -> None:
    from benchmarks import plots  # measuring needs no matplotlib

    if results:
        kind = "-training" if "training" in results else ""
        if not (kind or (eager(results) and results.get("ceilings"))):
            raise SystemExit("expected the results of a whole run of benchmarks, found only a part")
        device = "gpu" if "gpu" in results["machine"] else "cpu"
        (root / KEPT / f"{device}{kind}.json").write_text(dumps(results))
    for page, text in pages(root).items():
        page.write_text(text, "utf-8")
    for device in ("cpu", "gpu"):
        if kept := _kept(root, device):
            for name in _plots(kept):
                getattr(plots, name)(kept, root / KEPT / f"{device}-{name}.png")


def _kept(root: Path, name: str) -> Results | None:
    path = root / KEPT / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else None


def _plots(results: Results) -> list[str]:
    return ["headline", "sweeps"] if results.get("sweeps") else ["headline"]


def _machine(results: Results) -> str:
    machine = results["machine"]
    family, model = machine["cpu_family_and_model"]
    hardware = machine.get("gpu") or (
        f"{machine['cores']} cores of an {machine['cpu']} (family {family}, model {model}, "
        f"{machine['instruction_set']})"
    )
    text = f"Measured on {hardware}, with torch {machine['torch']}, at commit {machine['commit']}."
    if failed := [name for name, outcome in results.get("jobs", {}).items() if outcome != "ok"]:
        text += f" These jobs did not finish: {'; '.join(failed)}."
    return textwrap.fill(text, 100)


def _headline(results: Results) -> str:
    def span(arms: tuple[str, ...]) -> str:
        found = targets.ratios(eager(results), arms).values()
        return f"{min(found):.1f} to {max(found):.1f} times" if found else "an unmeasured multiple"

    return textwrap.fill(
        f"On the CPU, fastrnn runs {span(targets.RESETTING)} as fast as the best way to reset "
        f"torch's layer, and {span(('plain',))} as fast as that layer with no resets at all.",
        100,
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="?", type=Path)
    parser.add_argument("--publish", action="store_true")
    options = parser.parse_args(arguments)
    results = json.loads(options.results.read_text()) if options.results else None
    if results and not options.publish:
        print(summary(results))
    else:
        publish(results)


if __name__ == "__main__":
    main()
