"""The one exception that dmmc raises on purpose."""


class Error(Exception):
    """A refusal. The message names the term or argument, the rule it broke, and the fix."""
