"""Prints the tables of saved results: `python -m benchmarks.report RESULTS.json`.

Several files from one machine are joined. With --publish, the results replace those of their kind
in benchmarks/results, and the figures in the README and in the manual are rewritten. With no
file, the figures are rewritten from the results that are already there.
"""

import argparse
import json
from pathlib import Path

from benchmarks import publishing, scan
from benchmarks.saved import merged, summary


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="*", type=Path)
    parser.add_argument("--publish", action="store_true")
    options = parser.parse_args(arguments)
    runs = [json.loads(path.read_text()) for path in options.results]
    if len({("training" in run, "scans" in run, run["machine"].get("gpu")) for run in runs}) > 1:
        parser.error("expected results of one kind from one device, found several: give each apart")
    results = merged(runs) if len(runs) > 1 else next(iter(runs), None)
    if results and not options.publish:
        print(scan.table(results["scans"]) if "scans" in results else summary(results))
    else:
        publishing.publish(results)


if __name__ == "__main__":
    main()
