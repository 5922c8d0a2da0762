"""Operator calculus: everything that holds for any generator, with or without a known law."""
