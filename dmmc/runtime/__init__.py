"""Runs compiled kernels: cache, launch, solvers and `Model`. It needs torch, and never sympy."""
