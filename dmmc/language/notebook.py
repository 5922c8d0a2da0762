"""Lets a notebook show a declaration as formulas."""

from __future__ import annotations

from typing import Any

import dmmc


class ShownInNotebooks:
    def _repr_latex_(self: Any) -> str:
        # A notebook asks the object itself, so this goes round by the package's public face, as a user would.
        return str(dmmc.derive(self).declaration_in_notebook())
