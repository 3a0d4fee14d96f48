VENV ?= .venv
PYTHON ?= python3
CONFIG ?= configs/demo.yaml
BIN := $(VENV)/bin

# The digits of the lowest value over all GPUs, such as 550 for a driver or 80 for an A100.
gpu_number = $(shell nvidia-smi --query-gpu=$(1) --format=csv,noheader 2>/dev/null \
	| sed -nE 's/^$(2)$$/\1\2/p' | sort -n | head -n 1)
DRIVER := $(call gpu_number,driver_version,([0-9]+)()\.[0-9.]+)
CAPABILITY := $(call gpu_number,compute_cap,([0-9]+)\.([0-9]))
VENV_CUDA := $(shell sed -nE "s/^cuda.* = '(1[23])\..*/\1/p" \
	$(VENV)/lib/python3*/site-packages/torch/version.py 2>/dev/null | head -n 1)
# CUDA 13 needs driver 580 and compute capability 7.5. Without a GPU, as on a login node, an
# environment keeps the CUDA that it has.
ifdef DRIVER
CUDA_MAJOR ?= $(shell [ $(DRIVER) -ge 580 -a $(or $(CAPABILITY),75) -ge 75 ] && echo 13 || echo 12)
else
CUDA_MAJOR ?= $(or $(VENV_CUDA),13)
endif
ifeq ($(filter 12 13,$(CUDA_MAJOR)),)
$(error CUDA_MAJOR must be 12 or 13, not "$(CUDA_MAJOR)")
endif
# TensorRT downloads about 4 GB from NVIDIA, so it is added only where there is such a GPU.
TENSORRT ?= $(if $(DRIVER),yes,no)

EXTRAS := dev,lora,openvino,ray
# onnxruntime-genai needs a newer ONNX Runtime than the CUDA 12 set has.
ifeq ($(CUDA_MAJOR),13)
EXTRAS := $(EXTRAS),genai
endif

INSTALL := $(BIN)/python -m pip install --quiet --constraint envs/constraints-cu$(CUDA_MAJOR).txt
# The install is editable, so an environment that another checkout made has to be pointed here.
INSTALLED := $(VENV)/.benchmill-$(shell pwd | cksum | cut -d' ' -f1)-cu$(CUDA_MAJOR)
# The tests check our calls against these. They are 1 MB each, without TensorRT's libraries.
BINDINGS := $(if $(filter x86_64,$(shell uname -m)),10.16.1.11 11.4.0.106)
# Its sibling for RTX cards has a parser and a builder that run without a GPU, in 96 MB.
RTX := tensorrt-rtx-cu13-libs==1.7.1.116 tensorrt-rtx-cu13-bindings==1.7.1.116
# Or Snakemake's Slurm plugin would look for a controller as it loads.
NO_SLURM := SLURM_CONF=/dev/null

.PHONY: setup run test lint

# pip compiles only what it copies. Under PYTHONDONTWRITEBYTECODE, every job would do it again.
setup: $(INSTALLED) $(if $(filter yes,$(TENSORRT)),$(INSTALLED)-tensorrt)
	@$(BIN)/python -m compileall -q workflow

run: setup
	$(NO_SLURM) $(BIN)/benchmill run $(CONFIG)

# Three workers fill two cores, since the tests of Slurm and Ray spend much of their time waiting.
test: setup $(VENV)/tensorrt-bindings/.installed
	$(BIN)/python -m pytest --numprocesses 3 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/snakefmt --check Snakefile rules
	$(NO_SLURM) $(BIN)/snakemake --lint

$(INSTALLED): pyproject.toml $(wildcard envs/constraints*.txt)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "benchmill needs Python 3.11 or later: make PYTHON=python3.11")'
	@echo "Installing the CUDA $(CUDA_MAJOR) set into $(VENV) (NVIDIA driver: $(or $(DRIVER),none)); the first time, this takes several minutes and 7 GB."
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	rm -f $(VENV)/.benchmill-*
	$(INSTALL) --upgrade pip
# The wheels of CUDA 12 and 13 overwrite each other's files, so the other set is removed first.
ifneq ($(filter-out $(CUDA_MAJOR),$(VENV_CUDA)),)
	$(BIN)/python -m pip list --format=freeze \
		| grep -iE '^(torch=|torchvision=|onnxruntime|tensorrt|nvidia[-_]|cuda[-_])' \
		| xargs --no-run-if-empty $(BIN)/python -m pip uninstall --quiet --yes
endif
	$(INSTALL) --editable '.[$(EXTRAS)]'
	touch $@

# A site that cannot reach NVIDIA still gets the other runtimes.
$(INSTALLED)-tensorrt: $(INSTALLED)
	@echo "Installing TensorRT, which downloads about 4 GB from NVIDIA."
	@$(INSTALL) tensorrt-cu$(CUDA_MAJOR) && touch $@ || echo >&2 \
		"warning: TensorRT was not installed. PyTorch and ONNX Runtime work, and a config with" \
		"TensorRT targets is refused. make tries again each time, unless you add TENSORRT=no."

$(VENV)/tensorrt-bindings/.installed: Makefile | $(INSTALLED)
	mkdir -p $(@D)
	for version in $(BINDINGS); do \
		$(INSTALL) --upgrade --no-deps --target $(@D)/$${version%%.*} \
			tensorrt-cu13-bindings==$$version || exit 1; \
	done
	$(if $(BINDINGS),$(INSTALL) --upgrade --no-deps --target $(VENV)/tensorrt-rtx $(RTX))
	touch $@
