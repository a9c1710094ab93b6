"""Reads a checkpoint without running code in it, and moves another run's out of the way."""

import io
import itertools
import os
import pickle
import re
import warnings
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

File = str | os.PathLike[str] | IO[bytes]

# A rate that came from NumPy is pickled as one of its scalars.
_NUMPY = [np.float64().__reduce__()[0], np.dtype, *(type(np.dtype(t)) for t in ("f4", "f8", "i8"))]


def read(file: File, device: torch.device) -> Any:
    contents = Path(file).read_bytes() if isinstance(file, (str, os.PathLike)) else file.read()
    try:
        # torch checks no CRC. Its format before 1.6, which is no zip, can run code up to 2.5.
        with zipfile.ZipFile(io.BytesIO(contents)) as archive:
            for entry in archive.infolist():
                if entry.CRC:  # torch can be told to write none
                    archive.read(entry)
        with torch.serialization.safe_globals(_NUMPY):  # type: ignore[arg-type]
            return torch.load(io.BytesIO(contents), map_location=device, weights_only=True)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and (
            name := re.search(r"GLOBAL ([\w.]+)", str(error))
        ):
            raise ValueError(
                f"{file} holds {name[1]}, which is code, so nothing was loaded. If you trust the "
                "file, allow that with torch.serialization.add_safe_globals"
            ) from None
        raise ValueError(
            f"{file} is damaged, cut short or no checkpoint ({len(contents):,} bytes; "
            f"{str(error).partition(chr(10))[0]}), so nothing was loaded: take an earlier one"
        ) from error


def set_aside(file: Path) -> None:
    """Moves another run's file to a folder beside its own, with a warning."""
    place = file.rename(folder_beside(file.parent, [file]) / file.name)
    warnings.warn(f"another run wrote {file}, which is now {place}", stacklevel=2)


def folder_beside(folder: Path, files: list[Path]) -> Path:
    """Returns the first `<folder>-earlier-N` that has none of the files' names, and makes it."""
    folders = (folder.with_name(f"{folder.name}-earlier-{n}") for n in itertools.count(1))
    free = next(each for each in folders if not any((each / f.name).exists() for f in files))
    free.mkdir(exist_ok=True)
    return free
