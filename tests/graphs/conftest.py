import platform

import pytest

from canter.graphs import machine

AVX2 = "+avx,+avx2,+fma"


@pytest.fixture(params=["host", "avx2", "sse2"])
def processor(request, monkeypatch):
    """Code for this processor, and for the older ones that it can stand in for."""
    triple, _, features = machine.processor()
    if request.param != "host":
        if platform.machine() not in ("x86_64", "AMD64") or (request.param == "avx2" and "+avx512bw" not in features):
            pytest.skip("this processor is no newer than that")
        older = (triple, "haswell", AVX2) if request.param == "avx2" else (triple, "x86-64", "")
        monkeypatch.setattr(machine, "processor", lambda: older)
    return request.param
