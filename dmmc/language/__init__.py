"""The DSL: spaces, symbols, `Generator`, and the checks that a declaration must pass."""
