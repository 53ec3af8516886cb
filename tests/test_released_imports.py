"""What the released manual shows users importing stays at that path, however the manual and the code move on."""

import importlib

import pytest

# The rest are in their packages' `__all__`, and so in public_api.txt.
SHOWN = {
    "canter.envs.base": ["ArrayEnv"],
    "canter.training.algorithms.policy_gradient": ["OnPolicyLearner"],
    "canter.training.on_policy": ["A2CTrainer"],
    "canter.training.settings.base": ["Algorithm", "setting"],
    "canter.training.settings.on_policy": ["A2CSettings", "OnPolicySettings"],
}


@pytest.mark.parametrize("module", SHOWN)
def test_deep_imports_still_work(module):
    found = importlib.import_module(module)
    assert [name for name in SHOWN[module] if not hasattr(found, name)] == []
