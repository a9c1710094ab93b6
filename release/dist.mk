# `make dist` builds the sdist, and from it a wheel for each platform. `make test-wheels` installs
# each wheel and runs it: natively, under qemu and under Wine. Both need x86-64 Linux and
# micromamba, which fetches each platform's Python from conda-forge. For one platform alone:
#   make test-wheels PLATFORMS=win-64
PLATFORMS ?= linux-64 linux-aarch64 win-64
TOOLS := $(abspath .venv-dist)
# One level down, or Windows' Python would take the tools' pyvenv.cfg for its own.
PYTHONS := $(TOOLS)/pythons

# For each of conda-forge's platforms: Zig's name for it, and the wheel's tag.
TARGET_linux-64 := x86_64-linux-gnu.2.17
TARGET_linux-aarch64 := aarch64-linux-gnu.2.17
TARGET_win-64 := x86_64-windows-gnu
TAG_linux-64 := manylinux_2_17_x86_64
TAG_linux-aarch64 := manylinux_2_17_aarch64
TAG_win-64 := win_amd64

ZIG = $(TOOLS)/bin/python -m ziglang $(1) -target $(TARGET_$(2))
# Zig links its own C++ library in. Without -Bsymbolic, `new` would come from torch's, and the
# exceptions of one library cannot be caught by the other.
FOR_LINUX = CXXFLAGS=-I$(PYTHONS)/$*/include/python3.10 LDFLAGS='-s -Wl,-Bsymbolic'
FOR_WINDOWS = CXXFLAGS=-I$(PYTHONS)/$*/include LDFLAGS='-s -L$(PYTHONS)/$*/libs'
FROM_CONDA_FORGE = $(if $(shell command -v micromamba),,$(error install micromamba first)) \
    micromamba create --yes --quiet --override-channels --channel conda-forge

.PHONY: dist sdist test-wheels lint-workflow

dist: $(PLATFORMS:%=wheel-%)

sdist: $(TOOLS)/tools.installed
	rm -f dist/fastrnn-*
	$(TOOLS)/bin/python -m build --quiet --no-isolation --sdist

wheel-%: sdist $(PYTHONS)/%/python.installed
	rm -rf $(TOOLS)/source && mkdir $(TOOLS)/source
	tar -xf dist/fastrnn-*.tar.gz -C $(TOOLS)/source --strip-components 1
	FASTRNN_REQUIRE_EXTENSION=1 _PYTHON_HOST_PLATFORM=$(TAG_$*) CXX='$(call ZIG,c++,$*)' \
	    $(if $(filter win-64,$*),$(FOR_WINDOWS),$(FOR_LINUX)) PATH=$(TOOLS)/bin:$$PATH \
	    $(TOOLS)/bin/python -m build --quiet --no-isolation --wheel --outdir dist $(TOOLS)/source
	$(TOOLS)/bin/abi3audit --strict dist/fastrnn-*-$(TAG_$*).whl
	$(if $(filter linux-%,$*),$(TOOLS)/bin/auditwheel show --json dist/fastrnn-*-$(TAG_$*).whl \
	    | grep '"overall_tag": "$(TAG_$*)"')

$(TOOLS)/tools.installed: release/requirements.txt
	$(PYTHON) -m venv $(TOOLS)
	$(TOOLS)/bin/pip install --no-compile -r $<
	touch $@

# The oldest Python that the wheels serve. On Arm, torch needs glibc 2.28 under qemu.
.PRECIOUS: $(PYTHONS)/%/python.installed
$(PYTHONS)/%/python.installed:
	rm -rf $(@D)
	$(FROM_CONDA_FORGE) --prefix $(@D) --platform $* python=3.10 \
	    $(if $(filter linux-aarch64,$*),sysroot_linux-aarch64=2.28)
	touch $@

lint-workflow: $(TOOLS)/actionlint
	$</bin/actionlint

$(TOOLS)/actionlint:
	$(FROM_CONDA_FORGE) --prefix $@ actionlint

include tests/wheels/emulators.mk
