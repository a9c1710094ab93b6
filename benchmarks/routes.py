"""Names the routes that served a measurement, so that none can pass for another."""

from fastrnn._ops import choice

forget = choice.forget


def taken(backend: str = "auto") -> str:
    """Those of the layers with this `backend`, since `forget()`."""
    chosen = [found for (name, _), found in choice._choices.items() if name == backend]
    return ", ".join(sorted({each.candidate.name if each else "torch's layer" for each in chosen}))
