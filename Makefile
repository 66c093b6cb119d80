PYTHON ?= python3
BIN := .venv/bin
WORKERS ?= 2
RUNS ?= ../cba-lightning-runs
GRIDS ?= ablation,confirmation,candidate,best_seeds,untuned,reproduction,boundaries,mai,baselines,common_table,sizes

.PHONY: help demo docs test test-slow test-oldest test-slurm bench gpu results declare lint format

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "%-14s%s\n", $$1, $$2}' Makefile

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@ .venv/installed

.venv/installed-docs: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[docs]'
	touch $@ .venv/installed

demo: .venv/installed ## Compare ER with ER-CBA on digits, over five seeds
	$(BIN)/python -m cba_lightning -m experiment=demo wandb.mode=offline out=runs/demo
	$(BIN)/python -m cba_lightning.report runs/demo

docs: .venv/installed-docs ## Build the manual as a site in build/site; a broken link fails
	@# From scratch, since Sphinx would not check the links of an unchanged page again.
	rm -rf build/site
	$(BIN)/python -m sphinx --quiet --fail-on-warning --conf-dir docs/site . build/site
	@echo "Open build/site/index.html in a browser."

test: .venv/installed-dev ## Run the quick tests
	$(BIN)/python -m pytest -n $(WORKERS) -m 'not slow and not slurm'

test-slow: .venv/installed-dev ## Run the tests with real processes, wheels and datasets
	$(BIN)/python -m pytest -n $(WORKERS) -m slow

test-oldest: ## Run the quick tests on the lowest versions that pyproject.toml allows
	$(PYTHON) -m venv .venv-oldest
	grep -oE '"[a-z-]+>=[0-9.]+' pyproject.toml | sed 's/"//; s/>=/==/' > .venv-oldest/lowest.txt
	.venv-oldest/bin/python -m pip install --constraint .venv-oldest/lowest.txt --editable '.[dev]'
	.venv-oldest/bin/python -m pytest -n $(WORKERS) -m 'not slow and not slurm'

test-slurm: .venv/installed-dev ## Run a sweep on a one-node Slurm (needs root, slurm-wlm and munge)
	@# getaddrinfo resolves nothing for Slurm while 127.0.0.1 is the only address.
	unshare --net --uts sh -c 'ip link set lo up && ip address add 127.0.0.2/8 dev lo \
		&& hostname localhost && $(BIN)/python -m pytest -m slurm tests/cli/test_slurm.py'

bench: .venv/installed ## Time each feature beside plain PyTorch, and renew the docs; ONLY=steps for one group
	$(BIN)/python -m experiments.benchmarks $(ONLY)
	$(BIN)/python -m experiments.publish

gpu: .venv/installed-dev ## Run the CUDA tests and the GPU benchmark, and renew the docs' table
	$(BIN)/python -m experiments.gpu
	$(BIN)/python -m experiments.publish

results: .venv/installed ## Train what experiments/results lacks, and renew the docs from it
	@# From a copy of the last commit, so that edits cannot reach a queue that takes hours.
	$(BIN)/python -m pip install --no-deps --upgrade --target "$(RUNS)/code" "git+file://$(CURDIR)"
	cp -R experiments/results "$(RUNS)"
	PYTHONPATH="$(RUNS)/code" $(BIN)/python -P -m cba_lightning -m --config-dir experiments/grids \
		experiment=$(GRIDS) wandb.mode=disabled out="$(RUNS)/results" $(SETTINGS)
	$(BIN)/python -m experiments.publish "$(RUNS)/results"

declare: .venv/installed-dev ## After adding or editing code that trains or scores; CHANGED=methods.bic if results move
	$(BIN)/python -m experiments.declare $(CHANGED) --same $(SAME)
	$(BIN)/python -m experiments.publish

lint: .venv/installed-dev ## Run ruff, mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/installed-dev ## Format the code and sort its imports
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
