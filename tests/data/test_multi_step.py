import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from canter.data import MultiStep
from canter.data.keys import leaves_of
from canter.errors import InputError


def rollout(ends):
    """An end is 1 for truncated and 2 for terminated."""
    ends = torch.as_tensor(ends)[..., None]
    step = torch.arange(ends.numel()).view(ends.shape)
    following = {"observation": step + 1, "reward": torch.randn(ends.shape), "done": ends > 0, "terminated": ends > 1}
    return TensorDict(observation=step, next=following, batch_size=ends.shape[:-1])


ENDS = st.integers(1, 9).flatmap(
    lambda steps: st.lists(
        st.lists(st.sampled_from([0, 0, 0, 1, 2]), min_size=steps, max_size=steps), min_size=1, max_size=3
    )
)


@given(ENDS, st.integers(1, 5))
def test_against_a_loop(ends, n):
    data = rollout(ends)
    before = data.clone()
    out = MultiStep(0.9, n)(data)
    assert (data == before).all()
    for env, row in enumerate(ends):
        for t in range(len(row)):
            last = next(s for s in range(t, len(row)) if row[s] or s in (t + n - 1, len(row) - 1))
            total = sum(0.9 ** (s - t) * data["next", "reward"][env, s].item() for s in range(t, last + 1))
            assert out["next", "reward"][env, t].item() == pytest.approx(total, abs=1e-5)
            assert out["steps_to_next_obs"][env, t] == last - t + 1
            for name in ("observation", "done", "terminated"):
                assert out["next", name][env, t] == data["next", name][env, last]


def test_a_return_cut_short_by_truncation_is_discounted_by_the_steps_taken():
    data = rollout([0, 1, 0]).set(("next", "reward"), torch.tensor([[1], [1], [math.nan]]))
    first = MultiStep(0.9, 3)(data)[0]
    assert (first["steps_to_next_obs"], first["next", "terminated"]) == (2, False)
    assert (first["next", "reward"] + first["gamma"] * 10).item() == pytest.approx(10.0)


@given(ENDS, st.integers(1, 5), st.integers(1, 4))
def test_pushed_batches_are_not_shortened_at_their_borders(ends, n, steps):
    data, multi_step = rollout(ends), MultiStep(0.9, n)
    parts = [multi_step.push(leaves_of(part), 2) for part in data.split(steps, 1)] + [multi_step.flush()]
    joined = {key: torch.cat([part[key] for part in parts], 1) for key in parts[0]}
    torch.testing.assert_close(joined, leaves_of(multi_step(data)))
    assert multi_step.flush() == {}


def test_a_new_trajectory_id_stops_a_return_and_objects_move_with_their_step():
    data = rollout([0, 0, 0, 0]).set(("collector", "traj_ids"), torch.tensor([0, 0, 0, 1]))
    data = torch.stack(
        [step.set_non_tensor(("next", "text"), text) for step, text in zip(data.unbind(0), "abcd", strict=True)]
    )
    out = MultiStep(0.9, 2)(data)
    assert list(out["next", "text"]) == list("bccd")
    with pytest.raises(InputError, match="already"):
        MultiStep(0.9, 2)(out)
    with pytest.raises(KeyError, match="done"):
        MultiStep(0.9, 2)(data.exclude(("next", "done")))


def test_against_torchrl(torchrl):
    data = rollout([[0, 0, 0, 2, 0, 1, 0], [0, 0, 0, 0, 0, 0, 0]])
    ours, theirs = MultiStep(0.9, 3)(data), torchrl.data.MultiStep(0.9, 3)(data.clone())
    assert set(ours.keys(True, True)) == set(theirs.keys(True, True))
    for key in (
        "steps_to_next_obs",
        "gamma",
        *(("next", name) for name in ("observation", "reward", "original_reward")),
    ):
        torch.testing.assert_close(ours[key], theirs[key])
