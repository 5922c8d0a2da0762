"""Conveniences for a first model: a training loop and a small network. Nothing else depends on them."""
