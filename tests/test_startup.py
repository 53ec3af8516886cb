"""What start-up leaves out. Each check needs a process in which nothing has been imported yet."""

import subprocess
import sys

import pytest


def run(code):
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "command",
    [
        "ppo CartPole-v1 --steps 1024",
        "sac Pendulum-v1 --steps 256 --warmup-steps 64",
        "dqn CartPole-v1 --steps 512 --warmup-steps 64",
    ],
)
def test_training_imports_no_compiler_but_llvm(command, tmp_path):
    run(f"""
import gc, sys
from canter.cli.main import main
assert main(["train", *{command.split()}, "--eval-episodes", "1", "--out", {str(tmp_path)!r}]) == 0
assert not (found := {{"torch._dynamo", "sympy", "numba"}} & set(sys.modules)), found
assert gc.isenabled()
""")


@pytest.mark.parametrize("first", ["torch._dynamo", "torch._inductor.compile_fx", "torch.distributed.tensor"])
def test_tensordicts_marks_reach_dynamo_when_it_is_imported(first):
    run(f"""
import gc, importlib.util, torch
marks = torch.compiler.allow_in_graph, torch.compiler.assume_constant_result
from canter import train
assert marks == (torch.compiler.allow_in_graph, torch.compiler.assume_constant_result)
assert gc.isenabled()

import tensordict.utils
late = getattr(tensordict.utils, "allow_in_graph", marks[0])(lambda x: x)
importlib.util.find_spec("torch._dynamo")
import {first}
from torch._dynamo.trace_rules import is_callable_allowed
assert is_callable_allowed(late)
""")


def test_numba_waits_for_a_kernels_first_call():
    run("""
import sys
import numpy as np
from canter.kernels import draws, frames, links, scan, sum_tree
assert "numba" not in sys.modules
out = np.empty(5, np.int64)
draws.permuted(1, 5, 0, out)  # It calls another kernel.
assert sorted(out) == [0, 1, 2, 3, 4]
""")
