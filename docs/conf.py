"""Sphinx's settings. `make docs` builds the manual into site/."""

from typing import Any

from sphinx.application import Sphinx

import fastrnn

project = "fastrnn"
release = fastrnn.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = f"fastrnn {release}"
html_show_copyright = False
myst_heading_anchors = 3

default_role = "literal"  # docstrings put code in single backticks, as Markdown does
autodoc_default_options = {"members": True, "inherited-members": True, "member-order": "bysource"}
autodoc_inherit_docstrings = False
autodoc_typehints = "none"  # the docstrings give shapes, which say more than Tensor
toc_object_entries_show_parents = "hide"


def _skip_foreign(app: Sphinx, what: str, name: str, member: Any, *_: Any) -> bool | None:
    """Leaves out the methods that a class inherits from torch or from a framework."""
    ours = callable(member) and (getattr(member, "__module__", None) or "").startswith("fastrnn")
    return None if ours else True


def setup(app: Sphinx) -> None:
    app.connect("autodoc-skip-member", _skip_foreign)
