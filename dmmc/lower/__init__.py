"""The single exit from sympy: expressions and laws become IR nodes here."""
