import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch.testing import assert_close

from canter import objectives
from canter.envs import GymEnv, SerialEnv
from canter.modules import MLP, ValueOperator
from canter.objectives import GAE, td0_return_estimate, td1_return_estimate, td_lambda_return_estimate
from canter.objectives import generalized_advantage_estimate as gae

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def column(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype)[:, None]


def flags(*values):
    return column(*values, dtype=torch.bool)


def random_inputs(shape, dtype=torch.float32):
    value, next_value, reward = torch.randn(3, *shape).to(dtype).unbind()
    done = torch.rand(shape) < 0.3
    return value, next_value, reward, done, done & (torch.rand(shape) < 0.5)


@pytest.mark.parametrize("done, terminated, expected", [(1, 0, 10.9), (1, 1, 1.0), (0, 0, 10.9)])
def test_only_termination_stops_bootstrapping(done, terminated, expected):
    inputs = column(10), column(1), flags(done), flags(terminated)
    results = [
        td0_return_estimate(0.99, *inputs[:2], inputs[3]),
        td1_return_estimate(0.99, *inputs),
        td_lambda_return_estimate(0.99, 0.5, *inputs),
        gae(0.99, 0.5, column(3), *inputs)[1],
    ]
    assert_close(results, [column(expected)] * 4)


@pytest.mark.parametrize("gamma", [0.5, torch.full((3, 1), 0.5)])
@pytest.mark.parametrize("terminated, expected", [(0, (1.75, 3, 1)), (1, (1.25, 1, 1))])
def test_worked_gae(gamma, terminated, expected):
    result = gae(gamma, 0.5, column(0, 0, 0), column(0, 4, 0), column(1, 1, 1), flags(0, 1, 0), flags(0, terminated, 0))
    assert_close(result[0], column(*expected))


def test_a_truncated_return_is_discounted_by_the_steps_taken():
    assert td1_return_estimate(0.9, column(0, 10), column(1, 1), flags(0, 1), flags(0, 0))[0].item() == pytest.approx(
        10.0
    )


@pytest.mark.parametrize("tracked", [False, True])
def test_nan_at_a_terminated_step_is_ignored(tracked):
    next_value, gamma = (
        column(1, torch.nan, 1).requires_grad_(tracked),
        torch.tensor(0.9, requires_grad=tracked),
    )
    rest = next_value, column(1, 1, 1), flags(0, 1, 0)
    results = [
        td0_return_estimate(gamma, *rest),
        td_lambda_return_estimate(gamma, 0.5, *rest),
        *gae(gamma, 0.5, rest[1], *rest),
    ]
    assert torch.cat(results).isfinite().all()
    if tracked:
        assert all(grad.isfinite().all() for grad in torch.autograd.grad(torch.cat(results).sum(), [next_value, gamma]))


def looped(gamma, lmbda, value, next_value, reward, done, terminated, dim):
    gamma = torch.as_tensor(gamma, dtype=torch.float64).expand(reward.shape)
    steps = zip(*(x.double().unbind(dim) for x in (gamma, value, next_value, reward, done, terminated)), strict=True)
    found, carried = [], 0
    for g, v, v_next, r, d, t in reversed(list(steps)):
        carried = r + g * (1 - t) * v_next - v + g * lmbda * (1 - d) * carried
        found.insert(0, carried)
    return torch.stack(found, dim)


@pytest.mark.parametrize("device", DEVICES)
@given(
    shape=st.lists(st.integers(1, 7), min_size=1, max_size=4),
    dim=st.integers(-4, 3),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.float16, torch.bfloat16]),
    per_step=st.booleans(),
    strided=st.booleans(),
)
def test_any_shape_dtype_and_strides(device, shape, dim, dtype, per_step, strided):
    dim = dim % len(shape) - (len(shape) if dim < 0 else 0)
    inputs = [x.transpose(0, -1).contiguous().transpose(0, -1) if strided else x for x in random_inputs(shape, dtype)]
    gamma = torch.rand(shape) if per_step else 0.9
    expected = looped(gamma, 0.8, *inputs, dim)
    moved = [x.to(device) for x in inputs]
    advantage, target = gae(gamma, 0.8, *moved, time_dim=dim)
    close = {
        "atol": 30 * max(torch.finfo(dtype).eps, 1e-7),
        "rtol": 0,
        "check_dtype": False,
        "check_device": False,
    }
    assert advantage.dtype is dtype
    assert_close((advantage, target), (expected, expected + inputs[0]), **close)
    # With V = 0 in the present and (1 - lambda) V' ahead, the same recursion is the TD(lambda) return.
    ends = inputs[3].clone()
    ends.select(dim, -1).fill_(True)
    ahead = inputs[1].double() * torch.where(ends, 1, 0.2)
    assert_close(
        td_lambda_return_estimate(gamma, 0.8, *moved[1:], time_dim=dim),
        looped(gamma, 0.8, 0 * ahead, ahead, *inputs[2:], dim),
        **close,
    )


def test_gradients():
    value, next_value, reward, *ends = random_inputs((2, 4, 1), torch.float64)
    inputs = [
        x.clone().requires_grad_()
        for x in (torch.rand_like(value), torch.tensor(0.7).double(), value, next_value, reward)
    ]
    assert torch.autograd.gradcheck(lambda *x: gae(*x, *ends), inputs)
    assert torch.autograd.gradcheck(lambda g, k, v, *x: td_lambda_return_estimate(g, k, *x, *ends), inputs)


def test_shapes_never_broadcast_across_the_batch():
    with pytest.raises(ValueError, match="next_state_value"):
        td0_return_estimate(0.9, torch.zeros(3), torch.zeros(3, 1), flags(0, 0, 0))
    with pytest.raises(ValueError, match="done"):
        td1_return_estimate(0.9, torch.zeros(3, 1), torch.zeros(3, 1), torch.zeros(3, dtype=torch.bool))
    with pytest.raises(ValueError, match="gamma"):
        td0_return_estimate(torch.ones(3), torch.zeros(3, 1), torch.zeros(3, 1), flags(0, 0, 0))


@pytest.mark.parametrize("prefix", ["", "vec_"])
def test_functions_equal_torchrls(torchrl, prefix):
    value, *rest = random_inputs((3, 12, 1))
    for name, arguments in [
        ("generalized_advantage_estimate", (0.9, 0.8, value, *rest)),
        ("td_lambda_return_estimate", (0.9, 0.8, *rest)),
        ("td1_return_estimate", (0.9, *rest)),
    ]:
        assert_close(
            getattr(objectives, prefix + name)(*arguments),
            getattr(torchrl.objectives.value.functional, prefix + name)(*arguments),
        )


def cartpole_batch():
    env = SerialEnv(3, lambda: GymEnv("CartPole-v1", max_episode_steps=15))
    env.set_seed(0)
    data = env.rollout(40, break_when_any_done=False)
    assert data["next", "terminated"].any()
    assert data["next", "truncated"].any()
    return data


@pytest.mark.parametrize("average", [False, True])
def test_module_equals_torchrls(torchrl, average):
    data, critic = cartpole_batch(), ValueOperator(MLP(4, 1, depth=1))
    options = {"gamma": 0.9, "lmbda": 0.8, "value_network": critic, "average_gae": average}
    ours, theirs = GAE(**options)(data.clone()), torchrl.objectives.value.GAE(**options)(data.clone())
    for key in ("advantage", "value_target", "state_value", ("next", "state_value")):
        assert_close(ours[key], theirs[key].detach())


def test_shifted_runs_the_network_once_and_changes_nothing():
    data, critic, calls = cartpole_batch(), ValueOperator(MLP(4, 1, depth=1)), []
    expected = GAE(gamma=0.9, lmbda=0.8, value_network=critic)(data.clone())
    critic.module.register_forward_hook(lambda *arguments: calls.append(1))
    data["observation"].requires_grad_()
    shifted = GAE(gamma=0.9, lmbda=0.8, value_network=critic, shifted=True, differentiable=True)(data.clone())
    assert_close(shifted["advantage"], expected["advantage"])
    assert len(calls) == 1
    assert shifted["advantage"].requires_grad
    assert not expected["advantage"].requires_grad


def test_a_trace_stops_where_trajectories_were_joined():
    following = {"reward": column(1, 1, 1), "done": flags(0, 0, 0), "state_value": column(0, 0, 0)}
    data = TensorDict({"state_value": column(0, 0, 0), "next": following, ("collector", "traj_ids"): [0, 0, 1]}, [3])
    assert_close(GAE(gamma=1, lmbda=1, value_network=None)(data)["advantage"], column(2, 1, 1))
