"""Checks on arguments that the modules and the functions share."""

from torch import Tensor


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"expected {name} to be a tensor, found {type(value).__name__}")


def unpack_state(cell: str, hx: object) -> list[Tensor]:
    """`hx` as `[h, c]` for an LSTM and `[h]` for a GRU."""
    if cell == "gru":
        if isinstance(hx, Tensor):
            return [hx]
    elif isinstance(hx, (tuple, list)) and len(hx) == 2:
        h, c = hx
        if isinstance(h, Tensor) and isinstance(c, Tensor):
            return [h, c]
    expected = "one tensor, h" if cell == "gru" else "a pair of tensors, (h, c)"
    found = type(hx).__name__
    if isinstance(hx, (tuple, list)):
        found += f" of ({', '.join(type(part).__name__ for part in hx)})"
    raise TypeError(f"expected the {cell.upper()}'s hx to be {expected}, found {found}")
