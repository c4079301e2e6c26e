"""DebugUnderflowOverflow, as in transformers."""
