"""The Colab notebook's cells, run on the CPU in an environment that has torch and no fastrnn."""

import json
import os
import re
import site
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.processes import ROOT, python

RUN_ALL = """
import json, sys
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
run_command = shell.system

def checked(command):  # a notebook would go on after a `!` line that fails
    run_command(command)
    assert shell.user_ns["_exit_code"] == 0, command

shell.system = checked
for cell in json.loads(sys.argv[1]):
    shell.run_cell(cell).raise_error()
"""


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_installs_from_a_git_url_checks_times_trains_and_plots(tmp_path):
    notebook = json.loads((ROOT / "examples" / "colab.ipynb").read_bytes())
    cells = ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"]
    cells[0] = cells[0].replace('""', repr(f"file://localhost{ROOT}"))  # old pips need a host

    venv.create(colab := tmp_path / "colab", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": colab}))
    (packages / "ours.pth").write_text("\n".join(site.getsitepackages()))
    output = python(
        "-c", RUN_ALL, json.dumps(cells), cwd=tmp_path, executable=colab / "bin" / "python",
        PATH=f"{colab / 'bin'}:{os.environ['PATH']}", CUDA_VISIBLE_DEVICES="",
        IPYTHONDIR=tmp_path / "ipython", PYTHONPATH="",
    ).stdout  # fmt: skip

    assert (packages / "fastrnn" / "_native.abi3.so").exists()
    assert float(re.search(r"largest difference: (\S+)", output)[1]) < 1e-6
    assert "ok: route" in output
    assert "fastest" in output
    with_memory, without = map(float, re.findall(r"^return: (\S+)", output, re.MULTILINE))
    assert with_memory > without + 300
    assert (tmp_path / "curves.png").stat().st_size
    (named,) = re.findall(r"export (runs/\S+)", json.dumps(notebook))
    assert (tmp_path / named).is_dir()
