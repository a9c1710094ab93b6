"""Compiles what a call of each workload would launch on a GPU, and counts it. It needs no GPU."""

import argparse
import json
from pathlib import Path

from benchmarks.static.counts import Counts, count, record
from benchmarks.static.recording import Gpu, Launch
from fastrnn._bench.workloads import WORKLOADS, named

GPUS = {"sm_89": Gpu(89, multiprocessors=128), "sm_90": Gpu(90, 132)}  # an RTX 4090 and an H100


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.static", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="write the counted CUBINs there")
    parser.add_argument("--backend", default="auto", help="or cuda, triton, or a route: cuda/team")
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), metavar="NAME")
    args = parser.parse_args()
    try:
        workloads = {name: named(name) for name in args.workloads}
    except ValueError as error:
        parser.error(str(error))

    found: dict[str, dict[str, dict[str, object]]] = {}
    for arch, absent in GPUS.items():
        for name, workload in workloads.items():
            launches = record(workload, absent, args.backend)
            found.setdefault(arch, {})[name] = count(workload, launches)._asdict()
            if args.keep:
                keep(launches, args.keep / arch / name)
    print(json.dumps(found, indent=1) if args.json else table(found))


def keep(launches: list[Launch], folder: Path) -> None:
    """A CUBIN is named after the first of its kernels to be launched."""
    folder.mkdir(parents=True, exist_ok=True)
    cubins = [launch.cubin for launch in launches]
    for index, cubin in enumerate(filter(None, dict.fromkeys(cubins))):
        (folder / f"{index}-{launches[cubins.index(cubin)].name}.cubin").write_bytes(cubin)


def table(found: dict[str, dict[str, dict[str, object]]]) -> str:
    header = ["card", "workload", *(field.replace("_", " ") for field in Counts._fields)]
    rows = [header, ["---", "---", *["--:"] * len(Counts._fields)]]
    for arch, workloads in found.items():
        for name, counts in workloads.items():
            rows.append([arch, name, *("" if n is None else str(n) for n in counts.values())])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    main()
