"""Keeps results in benchmarks/results, and writes the manual's figures and plots from them."""

import json
import re
import textwrap
from pathlib import Path

from benchmarks import manual
from benchmarks.jobs import ROOT
from benchmarks.saved import dumps, summary
from benchmarks.tables import Results, eager

KEPT = Path("benchmarks", "results")
PAGES = ("README.md", "docs/results.md", "docs/kernels.md")
_BLOCK = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.S)


def pages(root: Path = ROOT) -> dict[Path, str]:
    """Returns the text of each page, with its marked blocks filled in from the kept results."""
    found = _blocks(root)

    def fill(match: re.Match[str]) -> str:
        return "\n\n".join(filter(None, [f"<!-- {match[1]} -->", found[match[1]], "<!-- end -->"]))

    return {root / page: _BLOCK.sub(fill, (root / page).read_text("utf-8")) for page in PAGES}


def publish(results: Results | None, root: Path = ROOT) -> None:
    """Keeps `results`, if given, in place of the earlier ones of their kind. Rewrites the pages."""
    from benchmarks import plots  # measuring needs no matplotlib

    if results:
        device = "gpu" if "gpu" in results["machine"] else "cpu"
        kind = "-training" if "training" in results else "-scan" if "scans" in results else ""
        if device == "cpu" and "frameworks" in results and not results["timings"]:
            kind = "-frameworks"
        if not (kind or eager(results)):
            raise SystemExit("expected the results of a whole run of benchmarks, found only a part")
        (root / KEPT / f"{device}{kind}.json").write_text(dumps(results))
    for page, text in pages(root).items():
        page.write_text(text, "utf-8")
    for device in ("cpu", "gpu"):
        if (kept := _kept(root, device)).get("sweeps"):
            plots.sweeps(kept, root / KEPT / f"{device}-sweeps.png")


def _blocks(root: Path) -> dict[str, str]:
    names = "cpu", "cpu-scan", "cpu-training", "cpu-frameworks"
    layers, scans, agents, adapters = (_kept(root, name) for name in names)
    blocks = {
        "headline": manual.headline(layers, agents, adapters),
        "layers": f"{manual.layers(layers)}\n\n{_machine(layers)}",
        "scans": f"{manual.scans(scans)}\n\n{_machine(scans)}",
        "agents": f"{manual.agents(agents)}\n\n{_machine(agents)}",
        "adapters": f"{manual.adapters(adapters)}\n\n{_machine(adapters)}",
        "learning": _learning(_kept(root, "learning")),
        "gpu": _gpu(root),
        "counts": manual.counts(_kept(root, "counts")),
    }
    if layers.get("sweeps"):
        blocks["layers"] += f"\n\n{_sweeps('cpu')}"
    return blocks


def _learning(results: Results) -> str:
    from benchmarks import learning  # which imports skrl

    runs = results["runs"]
    table = learning.table(
        runs, [row for row in learning.ROWS if any(r["row"] == row for r in runs)]
    )
    seeds, commits = (
        ", ".join(map(str, sorted({run[key] for run in runs}))) for key in ("seed", "commit")
    )
    machine = _machine({"machine": results["machine"] | {"commit": commits}})
    return f"{table}\n\nThe seeds are {seeds}. {machine}"


def _gpu(root: Path) -> str:
    """Returns every table of a GPU's results, or nothing if none are kept."""
    parts = []
    for kept in filter(None, (_kept(root, "gpu"), _kept(root, "gpu-training"))):
        parts += [_machine(kept), summary(kept), *[_sweeps("gpu")] * bool(kept.get("sweeps"))]
    return "\n\n".join(["## On a GPU", *parts]) if parts else ""


def _sweeps(device: str) -> str:
    return f"![Time against the done rate, B, T and H](../{KEPT.as_posix()}/{device}-sweeps.png)"


def _kept(root: Path, name: str) -> Results:
    path = root / KEPT / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def _machine(results: Results) -> str:
    machine = results["machine"]
    hardware = machine.get("gpu") or f"{machine['cores']} cores of an {machine['cpu']}"
    text = f"Measured on {hardware}, with torch {machine['torch']}, at commit {machine['commit']}."
    if failed := [name for name, outcome in results.get("jobs", {}).items() if outcome != "ok"]:
        text += f" These jobs did not finish: {'; '.join(failed)}."
    return textwrap.fill(text, 100)
