import pytest
import torch

from canter import graphs
from canter.modules import MLP
from canter.objectives import FlatAdam
from tests.device_emulator import Emulator


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    monkeypatch.setitem(graphs.RECORDERS, "cpu", Emulator)
    return request.param


def test_replays_run_no_python_but_see_new_inputs_and_draw_new_numbers(device):
    calls = []

    def noisy(batch, scale):
        calls.append(scale)
        return {"scaled": batch["x"] * scale, "noise": torch.rand_like(batch["x"])}

    function = graphs.capture(noisy, device, warmup=1)
    results = [function({"x": torch.full((2,), float(i))}, scale) for i in range(5) for scale in (1, 10)]
    assert [result["scaled"][0].item() for result in results] == [0, 0, 1, 10, 2, 20, 3, 30, 4, 40]
    assert len({result["noise"][0].item() for result in results}) == 10
    assert calls == [1, 10, 1, 10]
    assert function({"x": torch.ones(3)}, 1)["scaled"].shape == (3,)


def test_a_captured_optimiser_follows_its_schedule(device):
    def trained(wrap):
        torch.manual_seed(0)
        network = MLP(3, 1, depth=1).to(device)
        optimizer = FlatAdam(network.parameters(), max_grad_norm=0.1)
        update = wrap(lambda x: optimizer.minimize(network(x).square().mean()))
        for step in range(9):
            optimizer.lr = 0.1 / (1 + step)
            update(torch.randn(8, 3).to(device))
        return network.state_dict(), optimizer.state_dict()

    torch.testing.assert_close(trained(lambda f: graphs.capture(f, device)), trained(lambda f: f))


def test_the_emulator_refuses_what_a_gpu_would(monkeypatch):
    monkeypatch.setitem(graphs.RECORDERS, "cpu", Emulator)
    for function in (lambda x: x.sum().item(), lambda x: x[x > 0], lambda x: x + torch.tensor([1.0, 2.0])):
        with pytest.raises(RuntimeError, match="cannot be captured"):
            graphs.capture(function, "cpu")(torch.ones(2))


def test_without_a_gpu_the_function_is_left_alone():
    assert graphs.capture(abs, "cpu") is abs
