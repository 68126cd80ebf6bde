PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
KERNEL := {"kernelspec": {"name": "python3", "display_name": "Python 3"}}

.PHONY: demo install test test-slow docs bench scores

demo: .venv/.core
	$(BIN)/memtape train auto --env memtape/StatelessCartPole-v0 --until-return 475

install: .venv/.docs

test: .venv/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2 --dist loadgroup

test-slow: .venv/.docs
	$(BIN)/pytest -q -n 2 -m slow -rP

docs: .venv/.docs docs/tutorial.ipynb
	$(BIN)/mkdocs build

docs/tutorial.ipynb: docs/tutorial.md | .venv/.docs
	$(BIN)/jupytext --quiet --update --to ipynb --update-metadata '$(KERNEL)' $<

bench: .venv/.all
	$(BIN)/python -m benchmarks

scores: .venv/.all
	$(PIP) bsuite box2d minatar open_spiel stable-baselines3 "gymnasium[mujoco]"
	$(BIN)/python -m benchmarks.scores

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable .
	touch $@

.venv/.all: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable '.[dev,minari,onnx,pettingzoo,ray,suites,tune,video]'
	touch $@ .venv/.core

.venv/.docs: .venv/.all
	$(PIP) --editable '.[docs]'
	touch $@
