"""The stock callbacks, and the code that saves and resumes checkpoints."""
