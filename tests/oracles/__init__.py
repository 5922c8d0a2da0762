"""Slow, plain float64 statements of the mathematics. They share no code with the compiler."""
