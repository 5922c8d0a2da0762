"""Likelihood bounds, probability-flow densities and the error budget, from a program's kernels."""
