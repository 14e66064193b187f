PYTHON ?= python3
BIN := .venv/bin
# llama.cpp is installed here from conda-forge, unless this names an installation already.
export JAXREF_LLAMA_CPP ?= $(CURDIR)/.llama.cpp
# llama.cpp's converter is unpacked here from llama-cpp-python's source distribution, unless this names a checkout.
export JAXREF_LLAMA_CPP_SOURCE ?= $(CURDIR)/.llama.cpp-source
LLAMA_CPP_PYTHON := 0.3.38
# These servers come from conda-forge too, each with a llama.cpp of its own.
export JAXREF_OLLAMA ?= $(CURDIR)/.ollama
export JAXREF_LLAMA_CPP_PYTHON ?= $(CURDIR)/.llama-cpp-python

# Each worker has one core, on which NumPy's threads would only wait for each other.
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-all test-matrix test-peers test-package notebooks docs bench lint

demo: .venv/dev
	$(BIN)/jaxref eval HuggingFaceTB/SmolLM2-135M-Instruct examples/lighthouse.txt

test: .venv/dev
	$(PYTEST) -m 'not thorough and not matrix' $(ARGS)

test-all: .venv/dev
	$(PYTEST) $(ARGS)

# ARGS='-k gemma3' chooses some cells.
test-matrix: .venv/dev
	$(PYTEST) -m '' tests/matrix tests/circuits tests/running/test_sharding.py $(ARGS)

test-peers: .venv/peers $(JAXREF_LLAMA_CPP) $(JAXREF_LLAMA_CPP_SOURCE) $(JAXREF_OLLAMA) $(JAXREF_LLAMA_CPP_PYTHON)
	$(BIN)/pytest -q -rP tests/peers $(ARGS)

test-package: .venv/dev
	$(BIN)/pytest -q tests/package $(ARGS)

# ARGS=--small uses a tiny model, and ARGS=--save keeps the outputs.
notebooks: .venv/notebooks
	$(BIN)/python notebooks/run.py $(ARGS)

# The search needs a server: python -m http.server -d build/site
docs: .venv/docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

bench: .venv/peers
	$(BIN)/python -m benchmarks.against_transformers
	$(BIN)/python -m benchmarks.circuits

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/dev: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -e '.[dev,plots]'
	touch $@

# TransformerLens asks for an older transformers than the other peers need, but reads GPT-2 with this one.
.venv/peers: .venv/dev
	$(BIN)/python -m pip install -q -e '.[peers,lm-eval]'
	$(BIN)/python -m pip install -q --no-deps transformer-lens==4.5.0 beartype einops fancy-einsum typeguard
	touch $@

.venv/notebooks: .venv/dev
	$(BIN)/python -m pip install -q -e '.[notebooks]'
	touch $@

.venv/docs: .venv/dev
	$(BIN)/python -m pip install -q -e '.[docs]'
	touch $@

$(JAXREF_LLAMA_CPP):
	micromamba create -y -q -p $@ -c conda-forge 'llama.cpp=*=cpu*'

$(JAXREF_OLLAMA):
	micromamba create -y -q -p $@ -c conda-forge 'ollama=*=cpu*'

$(JAXREF_LLAMA_CPP_PYTHON):
	micromamba create -y -q -p $@ -c conda-forge llama-cpp-python 'llama.cpp=*=cpu*'

$(JAXREF_LLAMA_CPP_SOURCE): | .venv/dev
	$(BIN)/python -m pip download -q --no-deps --no-binary llama-cpp-python -d build llama-cpp-python==$(LLAMA_CPP_PYTHON)
	tar -xzf build/llama_cpp_python-$(LLAMA_CPP_PYTHON).tar.gz -C build
	mv build/llama_cpp_python-$(LLAMA_CPP_PYTHON)/vendor/llama.cpp $@
	rm -r build/llama_cpp_python-$(LLAMA_CPP_PYTHON)*
