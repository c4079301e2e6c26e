"""Notes the calls that a step makes between its modules, so that all of it can be replayed."""
