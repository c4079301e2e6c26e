"""The checks behind the alerts, one file for each. `check.py` says how to add one."""
