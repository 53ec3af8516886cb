.PHONY: mjlab

# mjlab pins an older MuJoCo than dm_control takes.
mjlab: .venv-mjlab/.ready
	.venv-mjlab/bin/pytest tests/training/sources/test_mjlab.py

.venv-mjlab/.ready: pyproject.toml
	test -x .venv-mjlab/bin/pip || $(PYTHON) -m venv .venv-mjlab
	.venv-mjlab/bin/pip install --quiet -e . mjlab==1.6.1 hypothesis pytest
	touch $@
