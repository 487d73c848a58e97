# Each target creates the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
PY = $(VENV)/bin/python
TRA = runs/tra-car-sheep-demo
SRA = runs/sra-day-dusk-demo

.PHONY: demo demo-tra demo-sra test lint
demo: $(VENV)/ready
	$(MAKE) -j2 demo-tra demo-sra
	$(PY) piit.py --image $(TRA)/scenes/val2017 --annotations $(TRA)/scenes/annotations/panoptic_val2017.json \
		--thing $(TRA) --stuff sky=$(SRA) --styles 3 --out out/demo
	$(PY) tools/pictures.py sheet out/demo

# These networks are too small to use a second thread efficiently, so the two train in parallel.
demo-tra demo-sra: demo-%: $(VENV)/ready
	OMP_NUM_THREADS=1 $(PY) train.py $*

test: $(VENV)/ready
	OMP_NUM_THREADS=1 $(PY) -m pytest -q -n 2

lint: $(VENV)/ready
	$(PY) -m pip install -q ruff mypy
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

$(VENV)/ready: requirements.txt Makefile
	$(PYTHON) -m venv $(VENV)
	$(PY) -m pip install -q -r requirements.txt pytest pytest-xdist
	touch $@
