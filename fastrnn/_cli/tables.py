"""A run's CSV logs. In each, a row begins with the run's transitions so far, and a return."""

import csv
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from fastrnn._files import write_whole

_FIRST_COLUMNS = ("transitions", "return")
_FIRST_NUMBER = re.compile(rb'"?(\d+)')
_ENDS = (b"\n", b"\r")  # of a line


class Table:
    """Appends rows. The file stays open, or on Windows a spreadsheet could lock the run out."""

    def __init__(self, path: Path, *further_columns: str) -> None:
        self._file = path.open("a", encoding="utf-8", newline="")
        self._writer = csv.writer(self._file)
        self.append([] if self._file.tell() else [_FIRST_COLUMNS + further_columns])

    def append(self, rows: Iterable[Sequence[object]]) -> None:
        self._writer.writerows(rows)
        self._file.flush()

    def sync(self) -> None:
        """Waits until the rows are on the disk, where a power cut leaves them."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def returns(path: Path) -> list[tuple[int, float]]:
    """Reads each row's transitions and return, in order. A file that is missing has no rows."""
    found = []
    for number, line in enumerate(_lines(path), 1):
        row = next(csv.reader([text := line.decode("utf-8-sig", "replace").strip()]))
        try:
            if _FIRST_NUMBER.match(line):
                found.append((int(row[0]), float(row[1])))
            elif "transitions" in row and row[:2] != [*_FIRST_COLUMNS]:
                raise ValueError("the header has another order")
        except (ValueError, IndexError):
            if line.endswith(_ENDS):  # or it is still being written
                raise ValueError(
                    f"{path}, line {number}: expected transitions, a comma and the return, found "
                    f"{text[:80]!r}: save it as plain CSV, with the columns in their first order"
                ) from None
    return sorted(found)


def cut_after(path: Path, transitions: int) -> None:
    """Removes the rows that are later than `transitions`, and a line that a kill has cut short."""

    def is_kept(line: bytes) -> bool:
        number = _FIRST_NUMBER.match(line)
        if number and b"," not in line and not line.endswith(_ENDS):  # cut within its number
            return False
        return not number or int(number[1]) <= transitions

    lines = _lines(path)
    kept = [line if line.endswith(_ENDS) else line + b"\r\n" for line in lines if is_kept(line)]
    if not transitions:
        path.unlink()
    elif kept != lines:
        write_whole(path, b"".join(kept))


def _lines(path: Path) -> list[bytes]:
    return path.read_bytes().splitlines(keepends=True) if path.exists() else []
