"""Writes a model as a package that runs without dmmc. Each export holds this code too, and reads its model with it."""
