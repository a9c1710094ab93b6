"""Figures as Markdown."""


def markdown(header: list[str], lines: list[list[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, rule, *lines)) if lines else ""


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def ratio(theirs: float | None, ours: float | None) -> str:
    """Their time or memory over ours. A loss is in bold."""
    if not (theirs and ours):
        return "-"
    return f"**{theirs / ours:.2f}x**" if theirs < ours else f"{theirs / ours:.2f}x"


def label(arm: str) -> str:
    return arm.replace("_", " ")
