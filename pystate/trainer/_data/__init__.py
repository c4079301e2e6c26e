"""The path from a loader to the model: which batches a rank gets, and how each is weighted."""
