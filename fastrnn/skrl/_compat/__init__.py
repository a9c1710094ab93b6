"""All that depends on skrl's version: its signatures, its keys, and its private names.

`v1` and `v2` define the same names. The rest of fastrnn speaks skrl 2's language.
"""

from typing import TYPE_CHECKING

try:
    import skrl
except ImportError as error:
    raise ImportError("fastrnn.skrl needs skrl: install fastrnn with its [skrl] extra") from error

if TYPE_CHECKING or skrl.__version__.startswith("2."):
    from fastrnn.skrl._compat import v2 as api
elif skrl.__version__.startswith("1.4."):
    from fastrnn.skrl._compat import v1 as api
else:
    raise ImportError(f"expected skrl 1.4.3 or 2.x for fastrnn.skrl, found {skrl.__version__}")

__all__ = ["api"]
