"""`dmmc.check`: runs a compiled process against its own declaration."""
