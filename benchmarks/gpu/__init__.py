"""The GPU tests and the GPU benchmark, as one command."""
