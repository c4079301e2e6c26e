"""Records the calls of torch that a step makes outside its modules, so that it can be replayed."""
