"""The shapes of networks, and users' own encoders."""

import warnings
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import canter
from canter.errors import InputError
from canter.training.api import evaluate, resume
from canter.training.settings.base import ACTIVATIONS
from canter.training.tools.export import export
from tests.own_tasks import QUICK, Dense, Noisy, Paying

X = np.float32([1, 0.5])


@pytest.mark.parametrize("algorithm, critic", [("ppo", "critic"), ("sac", "critics.1"), ("iql", "value")])
def test_actor_and_critic_have_their_own_widths_and_norms(algorithm, critic, runs):
    with pytest.warns(UserWarning, match="hidden has no effect beside"):
        run = runs(algorithm, actor_hidden=[3], critic_hidden="5 7", layer_norm=True)
    shapes = {name: list(x.shape) for name, x in runs.weights(run).items() if name.endswith("weight")}
    assert [shape[0] for name, shape in shapes.items() if name.startswith(critic)] == [5, 5, 7, 7, 1]
    assert [len(shape) for name, shape in shapes.items() if name.startswith("actor")] == [2, 1, 2]
    assert shapes["actor.layers.0.weight"] == [3, 2]
    assert np.isfinite(canter.load(run).value(X))


@pytest.mark.parametrize("activation", [*ACTIVATIONS, nn.LeakyReLU])
def test_each_activation(activation, runs):
    name = activation if isinstance(activation, str) else "leaky_relu"
    policy = canter.load(runs("a2c", activation=activation)).policy
    assert name.replace("_", "") in {type(module).__name__.lower() for module in policy.modules()}


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("algorithm", [name for name in QUICK if name not in ("dqn", "pqn", "bc")])
def test_an_encoder_is_shared_or_not_and_trains(algorithm, shared, runs):
    moving = runs.weights(runs(algorithm, encoder=Dense, share_encoder=shared))
    still = runs.weights(runs(algorithm, encoder=Dense, share_encoder=shared, lr=0))
    own = [name for name in moving if name.endswith("encoder.1.weight") and not name.startswith("target")]
    assert own[0] == "actor.encoder.1.weight"
    assert (len(own) == 1) == shared
    assert not any(torch.equal(moving[name], still[name]) for name in own)


@pytest.mark.parametrize(
    "algorithm, shared", [("ppo", True), ("dqn", False), ("sac", True), ("td3", False), ("bc", True)]
)
def test_an_encoder_runs_as_a_graph_with_workers_and_every_later_command(algorithm, shared, runs, capfd):
    settings = {"graphs": True, **({} if algorithm == "bc" else {"workers": 1})}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = runs(algorithm, encoder=partial(Dense, width=3), share_encoder=shared, **settings)
    assert "eager" not in capfd.readouterr().err + " ".join(str(each.message) for each in caught)
    assert 'encoder = "tests.own_tasks:Dense(width=3)"' in (run.path / "config.toml").read_text()
    resume(run, steps=2 * run.summary["steps"], workers=0)
    assert evaluate(run, episodes=2)["eval_return_mean"] == 4
    export(agent := canter.load(run), run.path / "policy.pt2")
    exported = torch.export.load(run.path / "policy.pt2").module()(torch.from_numpy(np.stack([X, X / 2, X])))
    np.testing.assert_allclose(exported[1], agent.act(X / 2), atol=1e-6)


SPACE = spaces.Dict(
    board=spaces.Box(0, 255, (8, 8, 3), np.uint8),
    pair=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([[2, 3]], start=[[1, 5]])]),
    bits=spaces.MultiBinary(2),
    ids=spaces.Box(0, 2**40, (2,), np.int64),
    real=spaces.Box(-5, 5, (), np.float64),
    action_mask=spaces.MultiBinary(3),
)


class Mixed(Paying):
    observation_space = SPACE

    def observe(self):
        return {**SPACE.sample(), "action_mask": np.int8([1, 1, 0])}


def test_an_encoder_is_told_the_space_and_given_its_values(runs):
    told, given = [], []

    class Spy(nn.Module):
        def __init__(self, space):
            super().__init__()
            told.append(space)

        def forward(self, observation):
            given.append(observation)
            return observation["real"][:, None]

    run = runs("ppo", partial(Mixed, discrete=True), encoder=Spy)
    assert all(space == SPACE for space in told)
    with pytest.raises(InputError, match=r"encoder, <Spy>, has no name.* encoder="):
        canter.load(run)
    observation = {**Mixed().observe(), "ids": np.array([2**40 - 1, 3])}
    assert canter.load(run, encoder=Spy).act_batch([observation])[0] in (0, 1)
    seen = given[-1]
    for name in ("board", "bits", "ids", "action_mask"):
        assert seen[name].tolist() == [observation[name].tolist()]
    assert [x.tolist() for x in seen["pair"]] == [[x.tolist()] for x in observation["pair"]]
    dtypes = [seen[name].dtype for name in ("board", "bits", "ids", "real")]
    assert dtypes == [torch.uint8, torch.float32, torch.int64, torch.float32]


def test_an_encoder_gets_standardised_values_only_if_asked(runs):
    for normalize in ({}, {"normalize_observations": True}):
        policy = canter.load(runs("a2c", encoder=Dense, **normalize)).policy
        assert np.array_equal(policy.encoder(torch.from_numpy(X)), X) == (not normalize)


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_dropout_and_batch_norm_count_only_in_updates(algorithm, graphs, runs):
    run = runs(algorithm, encoder=Noisy, num_envs=1, graphs=graphs)
    updates = {"ppo": 8, "sac": 16}[algorithm]
    assert runs.weights(run)["actor.encoder.1.num_batches_tracked"] == updates
    agent = canter.load(run)
    assert np.ptp([agent.act(X) for _ in range(5)]) < 1e-6


@pytest.mark.parametrize(
    "encoder, cause",
    [
        (nn.Linear(2, 2), "what makes a module"),
        (lambda space: 3, "must return an nn.Module"),
        (lambda space: nn.Linear(5, 2), r"failed on a batch of 3 observations of Box"),
        (lambda space: nn.Flatten(0), r"must give \[batch, features\].*shape \[6\]"),
        (partial(lambda module, space: module, nn.Linear(2, 2)), "one module twice"),
        ("tests.own_tasks:Dens", "Did you mean 'Dense'"),
        ("dense", "a class, a function or module:name"),
    ],
)
def test_a_bad_encoder_is_named_before_a_folder_is_made(encoder, cause, runs, tmp_path):
    with pytest.raises(InputError, match=cause):
        runs("sac", encoder=encoder)
    assert not (tmp_path / "runs").exists()


def test_a_run_cannot_bring_its_own_code(runs, tmp_path, monkeypatch):
    run = runs("a2c", encoder=Dense, wrappers=[gymnasium.wrappers.ClipAction], eval_episodes=0)
    (run.path / "planted.py").write_text("raise SystemExit('ran')")
    monkeypatch.syspath_prepend(run.path)
    config, text = run.path / "config.toml", (run.path / "config.toml").read_text()
    for old, new, command in [
        ("gymnasium.wrappers.transform_action:ClipAction", "planted:Wrapper", evaluate),
        ("gymnasium.wrappers.transform_action:ClipAction", "torch:load", evaluate),
        ('hook = ""', 'hook = "os:system"', resume),
        ("lr = 0.001", 'lr = "planted:schedule"', resume),
        ('eval_env = ""', 'eval_env = "planted:make"', evaluate),
    ]:
        config.write_text(text.replace(old, new))
        with pytest.raises(InputError, match="is not run unasked"):
            command(run)
        with pytest.raises(InputError, match="a file never chooses code"):
            canter.train("a2c", Paying, config=config, encoder=Dense)
    named = runs("a2c", encoder=Dense, eval_episodes=0)
    monkeypatch.syspath_prepend(named.path)
    (named.path / "tests").mkdir()
    (named.path / "tests" / "own_tasks.py").touch()
    with pytest.raises(InputError, match=r"in the run folder.*--encoder"):
        canter.load(named)
    assert canter.load(named, encoder=Dense).act(X).shape == (1,)


def test_torchs_transformer_acts_as_it_was_trained(runs):
    class Transformer(nn.Module):
        def __init__(self, space):
            super().__init__()
            self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), 1)

        def forward(self, observation):
            padding = torch.arange(2).expand(len(observation), 2) > 0
            return self.layers(observation[..., None] * torch.arange(4), src_key_padding_mask=padding).mean(1)

    rows = runs.rows(runs("ppo", encoder=Transformer, lr=0, graphs=True))
    assert [row["max_ratio"] for row in rows] == pytest.approx([1, 1], abs=1e-5)


class Fourier(nn.Module):
    def __init__(self, space, kept):
        super().__init__()
        self.register_buffer("waves", torch.randn(2, 4), persistent=kept)

    def forward(self, x):
        return (x @ self.waves).sin() + torch.randn(4)


def test_an_encoder_that_loading_could_not_make_again_is_refused(runs):
    backbone = nn.Linear(2, 2)
    with pytest.raises(InputError, match=r"returned its 0\.weight twice.*deepcopy"):
        runs("a2c", encoder=lambda space: nn.Sequential(backbone))
    with pytest.raises(InputError, match="register_buffer"):
        runs("a2c", encoder=partial(Fourier, kept=False))
    backbone.requires_grad_(False)
    runs("a2c", encoder=lambda space: nn.Sequential(backbone, Fourier(space, kept=True)))


@pytest.mark.parametrize("prepare", [lambda x: x / 2 if x.max() > 2 else x, lambda x: x.reshape(len(x), -1)])
def test_an_encoder_that_cannot_be_exported_is_told_in_one_line(prepare, runs, tmp_path, capsys):
    class Untraceable(Dense):
        def forward(self, x):
            return super().forward(prepare(x))

    agent = canter.load(runs("a2c", encoder=Untraceable, eval_episodes=0), encoder=Untraceable)
    with pytest.raises(InputError, match=r"^torch cannot export the encoder.*\)$"):
        export(agent, tmp_path / "policy.pt2")
    assert not capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_encoder_gets_targets_of_its_own(runs):
    weights = runs.weights(runs("td3", encoder=lambda space: torch.jit.script(nn.Linear(2, 4))))
    assert not torch.equal(weights["actor.encoder.weight"], weights["target_actor.encoder.weight"])
