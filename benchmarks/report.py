"""Turns saved results into tables: `python -m benchmarks.report RESULTS.json`.

With --publish it keeps them in benchmarks/results, and rewrites the plots there and whatever stands
between `<!-- cpu NAME -->` and `<!-- end -->` in the docs. With no file, it uses those kept. It
takes the training benchmark's results too.
"""

import argparse
import json
from pathlib import Path

from benchmarks import publishing, tables
from benchmarks.saved import summary


def table(timings: list[tables.Row]) -> str:
    return tables.times({}, timings)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="?", type=Path)
    parser.add_argument("--publish", action="store_true")
    options = parser.parse_args(arguments)
    results = json.loads(options.results.read_text()) if options.results else None
    if results and not options.publish:
        print(summary(results))
    else:
        publishing.publish(results)


if __name__ == "__main__":
    main()
