PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test docs bench browser ultralytics cuda constraints

demo: .venv/demo.installed
	$(BIN)/python integrations/digits_demo.py

test: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2

docs: .venv/test.installed
	$(BIN)/python docs/generate_api.py

bench: .venv/bench.installed
	$(BIN)/python -m benchmarks $(ARGS)

browser: .venv/browser.installed
	$(BIN)/pytest -q tests/browser/check_dashboards.py

ultralytics: .venv/test.installed .venv/ultralytics.installed
	$(BIN)/pytest -q tests/frameworks/check_ultralytics.py

cuda: .venv/test.installed .venv/bench.installed
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('make cuda needs a CUDA device')"
	$(BIN)/pytest -q -k "cuda or nccl or test_kernels"
	TRACKMETRICS_TRITON=1 $(BIN)/pytest -q -k cuda
	TRACKMETRICS_TRITON=1 $(BIN)/python -m benchmarks.cuda $(ARGS)

constraints: | $(BIN)/uv
	$(BIN)/uv pip compile -q pyproject.toml --all-extras --upgrade --no-annotate \
		--custom-compile-command "make constraints" -o constraints.txt

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q uv

# Installs the extra named by the stem. Without bytecode, each process would compile torch under PYTHONDONTWRITEBYTECODE.
.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/uv
	@echo "Installing the $* extra into .venv. The first run downloads several GB."
	$(BIN)/uv pip install -q --python $(BIN)/python --compile-bytecode -c constraints.txt -e ".[$*]"
	touch $@
