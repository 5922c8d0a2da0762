"""`python -m dmmc`."""

from dmmc.cli import main

raise SystemExit(main())
