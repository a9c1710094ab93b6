"""The layers' bases, which take a call from `forward` to `_ops`, or to a cell in plain torch."""

from fastrnn._layers.base import Layer

__all__ = ["Layer"]
