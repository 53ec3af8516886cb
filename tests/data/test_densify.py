import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from canter.data.densify import DensifyReward


def steps(reward, done, batch_size=None):
    return TensorDict({"next": {"reward": reward, "done": done}}, batch_size or done.shape[:-1])


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("discount, expected", [(1.0, [3, 3, 2, 4, 4, 5, 0]), (0.5, [1, 2, 2, 2, 4, 5, 0])])
def test_worked_values(discount, expected, dtype):
    reward, done = torch.tensor([0, 1, 2, 0, 4, 5, 0], dtype=dtype), torch.tensor([0, 0, 1, 0, 1, 0, 0]).bool()
    dense = DensifyReward(discount=discount)(steps(reward[:, None], done[:, None]))
    assert dense["next", "reward"].flatten().tolist() == expected


@given(st.integers(1, 6), st.integers(1, 9), st.floats(0, 1), st.booleans())
def test_agents_against_a_loop(envs, length, discount, time_first):
    reward, done = torch.randn(envs, length, 3, 1), torch.rand(envs, length, 1) < 0.3
    expected = reward.clone()
    for t in reversed(range(length - 1)):
        expected[:, t] += discount * expected[:, t + 1] * ~done[:, t, None]
    data = steps(reward.clone(), done).refine_names(None, "time")
    dense = DensifyReward(discount=discount, reward_key_out="to_go")(data.permute(1, 0) if time_first else data)
    dense = dense.permute(1, 0) if time_first else dense
    torch.testing.assert_close(dense["next", "to_go"], expected)
    assert torch.equal(dense["next", "reward"], reward)


def test_bad_input_is_named():
    with pytest.raises(KeyError, match="rewards"):
        DensifyReward(reward_key="rewards")(steps(torch.ones(3, 1), torch.ones(3, 1).bool()))
    with pytest.raises(ValueError, match=r"has shape \[3, 2\]"):
        DensifyReward()(steps(torch.ones(3, 1), torch.ones(3, 2).bool()))
    with pytest.raises(ValueError, match="discount"):
        DensifyReward(discount=float("nan"))
