"""Transition laws, found from the structure of a declaration. One rule per file."""
