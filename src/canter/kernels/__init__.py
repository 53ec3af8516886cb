"""Arrays in, arrays out: Numba on the CPU, Triton on CUDA."""
