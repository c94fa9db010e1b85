# Every target installs what it needs first. uv lives in .tools and the project in .venv.
UV := .tools/bin/uv
BIN := .venv/bin

.PHONY: install demo test quick lint

$(UV):
	python3 -m venv .tools
	.tools/bin/pip install --quiet uv

install: $(UV)
	$(UV) sync --quiet --python .tools/bin/python --group vllm-cpu
	$(BIN)/python examples/make_data.py

# make demo ARGS="rollout.engine=vllm train.max_staleness=0"
demo: install
	$(BIN)/groupwise train examples/quickstart.yaml --fresh $(ARGS)

test: install
	$(BIN)/pytest $(ARGS)

quick: install
	$(BIN)/pytest -m "not slow" $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
