"""Times dmmc beside its peers. Run `python -m benchmarks`."""
