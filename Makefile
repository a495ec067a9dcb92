BIN := .venv/bin

.PHONY: demo test lint gpu

demo: .venv/installed
	$(BIN)/torch-ope demo

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# With the Python that has the machine's own CUDA build of torch, and the `dev` extra.
gpu: PYTHON ?= python3
gpu:
	$(PYTHON) -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'No CUDA device was found.')"
	$(PYTHON) -m pytest tests/engine/test_cuda.py
	PYTHONPATH=.:$$PYTHONPATH $(PYTHON) benchmarks/gpu.py
	PYTHONPATH=.:$$PYTHONPATH $(PYTHON) benchmarks/layer.py

# The first Python of the right version, whatever `python3` is. PYTHON=... names another to try first.
.venv/installed: pyproject.toml constraints.txt .python-version
	@version=$$(cat .python-version); \
	for python in "$(PYTHON)" python$$version python3 python "$$(uv python find $$version 2>/dev/null)"; do \
		if "$$python" --version 2>/dev/null | grep -q "^Python $$version\."; then \
			$(BIN)/python --version 2>/dev/null | grep -q "^Python $$version\." || rm -rf .venv; \
			exec "$$python" -m venv .venv; \
		fi; \
	done; \
	echo "Python $$version was not found: get it with 'uv python install $$version' or from python.org." >&2; \
	exit 1
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
	touch $@
