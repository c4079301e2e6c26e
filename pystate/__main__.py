"""Runs the `pystate` command as `python -m pystate`."""

from pystate.cli import main

raise SystemExit(main())
