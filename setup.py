"""Builds `fastrnn._native` with ninja.

The module uses Python's limited API and links neither torch nor CUDA, so one binary serves
every Python and torch. It is optional: without a compiler the install succeeds, and the first call
says so. The CUDA kernels ship as source, and are compiled where they run.

CXX, CXXFLAGS and LDFLAGS choose the compiler and add flags. `release/dist.mk` cross-compiles so.
"""

import os
import re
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
ON_WINDOWS = sys.platform == "win32"  # the machine that builds; the compiler may target another
# The kernels use GCC's vector extensions, which MSVC lacks, and MinGW's GCC misaligns AVX vectors
# on the stack. So Windows builds with the clang of the ziglang package, which pip installs.
ZIG = [sys.executable, "-m", "ziglang", "c++", "-target", "x86_64-windows-gnu"]


def from_environment(name: str) -> list[str]:
    """Splits an environment variable into arguments. On Windows, a backslash escapes nothing."""
    text = os.environ.get(name, "")
    return shlex.split(text.replace("\\", "\\\\") if ON_WINDOWS else text)


def for_ninja(arguments: list[str]) -> str:
    """Joins arguments into a command line of a ninja file."""
    join = subprocess.list2cmdline if ON_WINDOWS else shlex.join
    return join(arguments).replace("$", "$$")


def target_macros(compiler: list[str]) -> set[str]:
    """Lists the macros that a compiler predefines, which name its target's processor and system."""
    command = [*compiler, "-x", "c++", "-E", "-dM", "-"]
    return set(re.findall(r"#define (\w+)", subprocess.check_output(command, input="", text=True)))


def instruction_sets(macros: set[str]) -> dict[str, list[str]]:
    """Gives the flags of each build of the CPU kernels. `csrc/cpu/dispatch.cpp` picks one."""
    sets: dict[str, list[str]] = {"baseline": []}  # SSE2 on x86-64, NEON on 64-bit Arm
    if "__x86_64__" in macros:
        sets["avx2"] = ["-mavx2", "-mfma"]
        sets["avx512"] = ["-mavx512f", "-mfma"]
    return sets


def link_flags(macros: set[str]) -> list[str]:
    flags = ["-shared", *from_environment("LDFLAGS")]
    if "_WIN32" in macros:
        return [*flags, f"-L{Path(sys.base_prefix, 'libs')}", "-lpython3"]
    if "__APPLE__" in macros:
        return [*flags, "-undefined", "dynamic_lookup"]
    return [*flags, "-ldl"]


class NinjaBuild(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        if self.plat_name.startswith("win"):  # setuptools would use the building machine's suffix
            return f"{Path(*fullname.split('.'))}.pyd"
        return super().get_ext_filename(fullname)

    def build_extension(self, ext: Extension) -> None:
        target = Path(self.get_ext_fullpath(ext.name))
        target.unlink(missing_ok=True)  # or a failed build would ship an earlier one's
        folder = Path(self.build_temp).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        try:
            import ninja

            with open(folder / "build.ninja", "w", encoding="utf-8") as file:
                self.describe(ninja.Writer(file))
            subprocess.run([Path(ninja.BIN_DIR, "ninja"), "-C", folder], check=True)
        except (ImportError, OSError, subprocess.CalledProcessError) as error:
            raise CompileError(f"could not compile the extension: {error}") from error
        target.parent.mkdir(parents=True, exist_ok=True)
        self.copy_file(str(folder / "native.so"), str(target))

    def describe(self, writer: "ninja.Writer") -> None:  # noqa: F821
        compiler = from_environment("CXX") or (ZIG if ON_WINDOWS else ["c++"])
        compiler = [*compiler, *FLAGS, *from_environment("CXXFLAGS")]
        macros = target_macros(compiler)
        compiler += [f"-I{CSRC}", f"-I{sysconfig.get_paths()['include']}"]
        writer.variable("cxx", for_ninja(compiler))
        command = "$cxx $flags -MD -MF $out.d -c $in -o $out"
        writer.rule("compile", command, depfile="$out.d", deps="gcc")
        writer.rule("link", f"$cxx $in {for_ninja(link_flags(macros))} -o $out")

        objects = {f"{source}.o": (source, []) for source in SOURCES}
        digest = runpy.run_path(str(CSRC.parent / "fastrnn" / "_extension.py"))["source_digest"]()
        objects["module.cpp.o"] = ("module.cpp", [f'-DFASTRNN_SOURCES="{digest}"'])
        for name, flags in instruction_sets(macros).items():
            objects[f"{name}.o"] = ("cpu/kernels.cpp", [*flags, f"-DFASTRNN_ISA={name}"])
        for name, (source, flags) in objects.items():
            writer.build(name, "compile", str(CSRC / source), variables={"flags": for_ninja(flags)})
        writer.build("native.so", "link", list(objects))


class WithCudaSources(build_py):
    """Copies the CUDA sources into the package. A link would not survive a zip archive."""

    def run(self) -> None:
        super().run()
        target = Path(self.build_lib, "fastrnn", "_kernels", "cuda", "csrc")
        shutil.rmtree(target, ignore_errors=True)  # an earlier build's
        shutil.copytree(CSRC / "cuda" / "kernels", target / "cuda" / "kernels")
        for name in ("cells.h", "scans.h"):
            shutil.copy(CSRC / name, target)


# An install goes on without the extension. A build of it alone, or of a wheel to release, fails.
OPTIONAL = "build_ext" not in sys.argv and not os.environ.get("FASTRNN_REQUIRE_EXTENSION")

setup(
    ext_modules=[Extension("fastrnn._native", sources=[], py_limited_api=True, optional=OPTIONAL)],
    cmdclass={"build_ext": NinjaBuild, "build_py": WithCudaSources},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
