# `make frameworks`: the adapters on every version that Isaac Lab installs, and on the newest.
# The environment holds one version of each framework, and every other lies in a folder of its own.

RSL_RL := 5.5.1
# Isaac Lab 2.1 to 2.3. These run on torch 2.7 too.
ISAAC_2_RSL_RL := 2.3.1 2.3.3 3.0.1 3.1.2
# The two between 3.1 and 5, the first 5, mjlab's, and the newest.
OTHER_RSL_RL := 3.3.0 4.0.1 5.0.1 5.4.2 6.1.0
# Versions on PyPI, which has neither Isaac Lab's fork nor a 2.x. For one of those, name its source:
#   make frameworks RL_GAMES=fork RL_GAMES_fork=git+https://github.com/isaac-sim/rl_games.git@python3.11
RL_GAMES ?= 1.6.1
RLLIB := $(VENV)/rllib

BESIDE := $(addprefix $(VENV)/rsl-rl-lib-,$(ISAAC_2_RSL_RL) $(OTHER_RSL_RL)) \
    $(addprefix $(VENV)/rl-games-,$(RL_GAMES))
# One process each: they are short, and most of their time is torch's import.
FRAMEWORK_TESTS := $(BIN)/pytest -q -m '' $(ARGS)

.PHONY: frameworks framework-versions

frameworks: framework-versions $(RLLIB)
	PYTHONPATH=$(abspath $(RLLIB)) $(BIN)/pytest tests/frameworks/rllib_example.py
	$(MAKE) framework-versions VENV=.venv-2.7 PINS="torch==2.7.1 $(FOR_OLD_TORCH)" OTHER_RSL_RL=

framework-versions: $(VENV)/dev.installed $(BESIDE)
	$(FRAMEWORK_TESTS) tests/frameworks
	for folder in $(abspath $(BESIDE)); do \
	    case $$folder in */rsl-rl-lib-*) name=rsl_rl;; *) name=rl_games;; esac; \
	    echo $$folder; \
	    PYTHONPATH=$$folder $(FRAMEWORK_TESTS) tests/frameworks -k test_$$name || exit; \
	done

$(VENV)/rsl-rl-lib-%: | $(BIN)/python
	$(INSTALL) --no-deps --target $@ rsl-rl-lib==$*

# 1.6.1 imports gym, and declares Python 3.10 its last although Isaac Lab runs it on later ones.
$(VENV)/rl-games-%: | $(BIN)/python
	$(BIN)/pip install --no-compile --no-deps --ignore-requires-python --target $@ \
	    '$(or $(RL_GAMES_$*),rl-games==$*)' gym==0.23.1 gym-notices

# With its own dependencies, since it pins gymnasium.
$(RLLIB): | $(BIN)/python
	$(INSTALL) --target $@ 'ray[rllib]~=2.61.0'
