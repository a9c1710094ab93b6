"""Python runs this as it starts. It adapts each of a few modules to the mock, once imported."""

import importlib.machinery
import os
import sys
from pathlib import Path

ADAPTERS = {
    "torch": "adapt_torch",
    "triton.runtime.interpreter": "adapt_triton",
    "fastrnn._kernels.cuda": "adapt_fastrnn",
}


class Adapting:
    @staticmethod
    def find_spec(name, path, target=None):
        if name not in ADAPTERS:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_adapt(module):
            load(module)
            getattr(importlib.import_module("tests.mock_gpu.adapters"), ADAPTERS[name])(module)

        spec.loader.exec_module = load_and_adapt
        return spec


sys.path.append(str(Path(__file__).parents[3]))
sys.meta_path.insert(0, Adapting)
os.environ["TRITON_INTERPRET"] = "1"
