# Unity's own package installs only on Python 3.10.1 to 3.10.12, so it gets an environment from micromamba.
# Its server listens on every interface, so it runs in a network namespace that has only loopback (Linux).
.PHONY: unity-official mappo cloning

unity-official: .venv/.dev .venv-mlagents/.ready
	unshare --user --map-root-user --net sh -c \
		'ip link set lo up && exec $(BIN)/python -m benchmarks.unity .venv-mlagents/bin/python $(ARGS)'

mappo: .venv/.dev
	$(BIN)/python -m benchmarks.mappo $(ARGS)

cloning: .venv/.dev
	$(BIN)/python -m benchmarks.cloning $(ARGS)

.venv-mlagents/.ready:
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-mlagents --override-channels -c conda-forge python=3.10.12 pip
	.venv-mlagents/bin/pip install --quiet mlagents-envs==1.1.0
	touch $@
