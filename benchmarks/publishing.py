"""Keeps results in benchmarks/results, and writes the docs' figures and plots from those kept."""

import json
import re
import textwrap
from pathlib import Path

from benchmarks import tables
from benchmarks.frameworks import workloads as frameworks
from benchmarks.jobs import ROOT
from benchmarks.saved import dumps, summary
from benchmarks.tables import Results, eager
from benchmarks.training import tables as training
from benchmarks.workloads import ODD, TINY
from fastrnn._bench.arms import RESETTING

KEPT = Path("benchmarks", "results")
PAGES = ("README.md", "docs/benchmarks.md", "docs/frameworks.md", "docs/training.md")
_NO_GPU = "**There are no GPU figures: nothing has been measured on one.**"


def blocks(cpu: Results, gpu: Results | None) -> dict[str, str]:
    """The parts of the docs that come from results."""
    found = {
        "cpu machine": _machine(cpu),
        "cpu headline": _headline(cpu),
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
    if kept := _kept(root, "cpu-frameworks"):
        found["cpu frameworks"] = f"{_machine(kept)}\n\n{frameworks.table(kept)}"
    kept = _kept(root, "gpu-training")
    found["gpu training"] = f"{_machine(kept)}\n\n{summary(kept)}" if kept else _NO_GPU
    marked = re.compile(r"<!-- ([cg]pu \w+) -->\n.*?<!-- end -->", re.S)

    def fill(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n\n{found[match[1]]}\n\n<!-- end -->"

    return {root / page: marked.sub(fill, (root / page).read_text("utf-8")) for page in PAGES}


def publish(results: Results | None, root: Path = ROOT) -> None:
    from benchmarks import plots  # measuring needs no matplotlib

    if results:
        device = "gpu" if "gpu" in results["machine"] else "cpu"
        kind = "-training" if "training" in results else ""
        if device == "cpu" and "frameworks" in results and not results["timings"]:
            kind = "-frameworks"
        if not (kind or eager(results)):
            raise SystemExit("expected the results of a whole run of benchmarks, found only a part")
        if kind == "-training" and device == "cpu" and not {"counts", "soaks"} <= results.keys():
            raise SystemExit("expected a training run with --soak 10000, found one without")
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
    hardware = machine.get("gpu") or f"{machine['cores']} cores of an {machine['cpu']}"
    text = f"Measured on {hardware}, with torch {machine['torch']}, at commit {machine['commit']}."
    if failed := [name for name, outcome in results.get("jobs", {}).items() if outcome != "ok"]:
        text += f" These jobs did not finish: {'; '.join(failed)}."
    return textwrap.fill(text, 100)


def _headline(results: Results) -> str:
    def span(arms: tuple[str, ...]) -> str:
        found = tables.ratios(eager(results), arms).values()
        return f"{min(found):.1f} to {max(found):.1f} times" if found else "an unmeasured multiple"

    return textwrap.fill(
        f"On the CPU, fastrnn runs {span(RESETTING)} as fast as the best way to reset "
        f"torch's layer, and {span(('plain',))} as fast as that layer with no resets at all.",
        100,
    )
