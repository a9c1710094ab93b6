"""Builds `fastrnn._native` with ninja.

The module uses Python's limited API and links neither torch nor CUDA, so one binary serves
every Python and torch. It is optional: without a compiler the install succeeds, and the first call
says so. The CUDA kernels ship as source, and are compiled where they run.
"""

import os
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import CompileError

CSRC = Path(__file__).resolve().parent / "csrc"
SOURCES = [
    *(f"cpu/{name}.cpp" for name in ("bindings", "dispatch", "runtime")),
    *(f"cuda/{name}.cpp" for name in ("bindings", "driver", "launcher")),
]
FLAGS = [
    "-std=c++17",
    "-O3",
    "-ffp-contract=fast",
    "-fPIC",
    "-fvisibility=hidden",
    "-Wall",
    "-Wextra",
    "-DPy_LIMITED_API=0x030A0000",
]


def instruction_sets(compiler: list[str]) -> dict[str, list[str]]:
    """The builds of the CPU kernels; `csrc/cpu/dispatch.cpp` picks among them at run time."""
    sets: dict[str, list[str]] = {"baseline": []}  # SSE2 on x86-64, NEON on 64-bit Arm
    target = subprocess.check_output([*compiler, "-dumpmachine"], text=True)
    if target.startswith(("x86_64", "amd64")):
        sets["avx2"] = ["-mavx2", "-mfma"]
        sets["avx512"] = ["-mavx512f", "-mfma"]
    return sets


def from_environment(name: str, default: str = "") -> list[str]:
    return shlex.split(os.environ.get(name, default))


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        if sys.platform == "win32":
            raise CompileError("the CPU kernels use GCC's vector extensions, which MSVC lacks")
        target = Path(self.get_ext_fullpath(ext.name))
        target.unlink(missing_ok=True)  # or a failed build would ship an earlier one's
        folder = Path(self.build_temp).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        try:
            import ninja

            with open(folder / "build.ninja", "w") as file:
                self.describe(ninja.Writer(file))
            subprocess.run([Path(ninja.BIN_DIR, "ninja"), "-C", folder], check=True)
        except (ImportError, OSError, subprocess.CalledProcessError) as error:
            raise CompileError(f"could not compile the extension: {error}") from error
        target.parent.mkdir(parents=True, exist_ok=True)
        self.copy_file(str(folder / "native.so"), str(target))

    def describe(self, writer: "ninja.Writer") -> None:  # noqa: F821
        compiler = [*from_environment("CXX", "c++"), *FLAGS, *from_environment("CXXFLAGS")]
        compiler += [f"-I{CSRC}", f"-I{sysconfig.get_paths()['include']}"]
        link = ["-shared", "-ldl", *from_environment("LDFLAGS")]
        if sys.platform == "darwin":
            link += ["-undefined", "dynamic_lookup"]
        writer.variable("cxx", shlex.join(compiler))
        command = "$cxx $flags -MD -MF $out.d -c $in -o $out"
        writer.rule("compile", command, depfile="$out.d", deps="gcc")
        writer.rule("link", f"$cxx $in {shlex.join(link)} -o $out")

        objects = {f"{source}.o": (source, []) for source in SOURCES}
        digest = runpy.run_path(str(CSRC.parent / "fastrnn" / "_extension.py"))["source_digest"]()
        objects["module.cpp.o"] = ("module.cpp", [shlex.quote(f'-DFASTRNN_SOURCES="{digest}"')])
        for name, flags in instruction_sets(compiler).items():
            objects[f"{name}.o"] = ("cpu/kernels.cpp", [*flags, f"-DFASTRNN_ISA={name}"])
        for name, (source, flags) in objects.items():
            writer.build(name, "compile", str(CSRC / source), variables={"flags": flags})
        writer.build("native.so", "link", list(objects))


class WithCudaSources(build_py):
    """Copies them into the package. A link would not survive a zip archive, or git on Windows."""

    def run(self) -> None:
        super().run()
        target = Path(self.build_lib, "fastrnn", "_kernels", "cuda", "csrc")
        shutil.rmtree(target, ignore_errors=True)  # an earlier build's
        shutil.copytree(CSRC / "cuda" / "kernels", target / "cuda" / "kernels")
        for name in ("cells.h", "scans.h"):
            shutil.copy(CSRC / name, target)


OPTIONAL = "build_ext" not in sys.argv  # an install goes on without it, and a build of it fails

setup(
    ext_modules=[Extension("fastrnn._native", sources=[], py_limited_api=True, optional=OPTIONAL)],
    cmdclass={"build_ext": NinjaBuild, "build_py": WithCudaSources},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
