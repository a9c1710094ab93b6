# `make test-wheels`: runs installed.py with each wheel, in its platform's Python.

# Isaac Sim's torch. The x86-64 Linux wheel runs with the development environment's.
EMULATED_TORCH ?= torch==2.7.1
# That of torch's build for CUDA 12.8. Later ones call into the driver, which the mock cannot answer.
NVRTC := nvidia-cuda-nvrtc-cu12==12.8.93
ARM := $(PYTHONS)/linux-aarch64
WINDOWS := $(PYTHONS)/win-64
INTO := $(TOOLS)/bin/uv pip install --quiet --python $(TOOLS)/bin/python
INTO_ARM := $(INTO) --python-version 3.10 --python-platform aarch64-manylinux_2_28 \
    --target $(ARM)/lib/python3.10/site-packages
INTO_WINDOWS := $(INTO) --python-version 3.10 --python-platform x86_64-pc-windows-msvc \
    --target $(WINDOWS)/Lib/site-packages
WHEEL = --reinstall-package fastrnn "$$(echo dist/fastrnn-*-$(TAG_$(1)).whl)$(2)"
# Installs Debian packages, unless a program is there already.
NEEDING = command -v $(1) || { $(SUDO) apt-get update \
    && $(SUDO) apt-get install --yes --no-install-recommends $(2); }
COMMA := ,
SUDO = $(if $(filter 0,$(shell id -u)),,sudo)
# Wine's own C library lacks functions that NumPy calls, so this takes Microsoft's, beside Python.
# Intel's OpenMP aborts when it asks Wine about the cores.
WINE := WINEPREFIX=$(TOOLS)/wine WINEDEBUG=-all WINEDLLOVERRIDES='ucrtbase=n,b;winedbg.exe=d' \
    KMP_AFFINITY=disabled wine

test-wheels: $(PLATFORMS:%=test-wheel-%)

test-wheel-linux-64: wheel-linux-64 $(VENV)/dev.installed
	$(INTO) --target $(TOOLS)/site --no-deps $(call WHEEL,linux-64)
	PYTHONPATH=$(TOOLS)/site $(BIN)/python tests/wheels/installed.py $(ARGS)

# Emulation is too slow to train.
test-wheel-linux-aarch64: wheel-linux-aarch64
	$(call NEEDING,qemu-aarch64,qemu-user)
	$(INTO_ARM) $(EMULATED_TORCH) numpy pytest $(call WHEEL,linux-aarch64)
	cp tests/wheels/python-under-qemu $(ARM)/bin
	$(ARM)/bin/python-under-qemu tests/wheels/installed.py -k 'not Commands' $(ARGS)

# Windows' Python needs pipes from Wine, or it finds no standard streams. micromamba puts pip in
# lib/, which would hide Lib/.
test-wheel-win-64: SHELL := bash -o pipefail
test-wheel-win-64: wheel-win-64
	$(call NEEDING,wine,wine wine64)
	rm -rf $(WINDOWS)/lib
	$(INTO_WINDOWS) $(EMULATED_TORCH) pytest $(NVRTC) \
	    $(call WHEEL,win-64,[skrl$(COMMA)onnx])
	$(call ZIG,cc,win-64) -O1 -s -ffreestanding -nostdlib -shared tests/wheels/nvcuda.c \
	    -o $(TOOLS)/nvcuda.dll
	$(WINE) winecfg -v win10
	: | $(WINE) $(WINDOWS)/python.exe tests/wheels/installed.py $(ARGS) 2>&1 | cat
	: | MOCK_DRIVER=$(TOOLS)/nvcuda.dll $(WINE) $(WINDOWS)/python.exe \
	    tests/wheels/windows_cuda.py 2>&1 | cat
