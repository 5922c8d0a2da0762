"""Error against network calls: rows 9 and 10. These are counts, so they do not depend on the machine."""
