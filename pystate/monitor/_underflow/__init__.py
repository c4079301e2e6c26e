"""A faster replacement for transformers' DebugUnderflowOverflow."""
