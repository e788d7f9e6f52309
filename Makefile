PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test lint gpu-check learned pretrained

demo: .venv/installed
	$(BIN)/patchattack attack --target lionfish

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

# Checks and times the GPU path, and downloads nothing.
gpu-check: .venv/installed
	$(BIN)/python -m patch_env.benchmarks.gpu_check

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

# Trains the two priors of the `learned` agent. TRAINING holds one ImageNet image of each class.
SOURCES := timm:resnet18.a1_in1k timm:mobilenetv2_100.ra_in1k timm:resnet34.a1_in1k \
	timm:convnext_atto.d2_in1k timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k
LEARN := $(BIN)/patchattack train --algorithm learned --tasks $(TRAINING) --victim $(SOURCES) \
	--queries 30000 --eval-every 10000
learned: .venv/installed
	$(LEARN) --out build/untargeted
	$(LEARN) --out build/targeted --targeted
	for goal in untargeted targeted; do cp build/$$goal/policy.* agents/strategies/learned/$$goal; done

# Trains the `pretrained` agent on the shipped training tables.
pretrained: .venv/installed
	$(BIN)/patchattack train --tasks table:train --algorithm grid_a2c --envs 32 --queries 1200000 \
		--out build/pretrained
	cp build/pretrained/policy.* agents/learning/pretrained
