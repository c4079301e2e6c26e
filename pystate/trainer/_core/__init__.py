"""The context, and the classes that users subclass."""
