PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo install test test-slow bench scores

demo: .venv/.core
	$(BIN)/memtape train --env memtape/StatelessCartPole-v0 --memory lstm --until-return 475

install: .venv/.all

test: .venv/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2 --dist loadgroup

test-slow: .venv/.all
	$(BIN)/pytest -q -n 2 -m slow -rP

bench: .venv/.all
	$(BIN)/python -m benchmarks

scores: .venv/.all
	$(BIN)/python -m benchmarks.scores

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable .
	touch $@

.venv/.all: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable '.[dev,minari,onnx,pettingzoo,ray,suites,tune,video]'
	touch $@ .venv/.core
