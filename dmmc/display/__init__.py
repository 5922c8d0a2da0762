"""Shows a derivation: `appendix` builds one document, which `latex` and `terminal` render."""
