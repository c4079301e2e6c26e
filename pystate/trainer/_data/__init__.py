"""From a loader to the model: which batches a rank gets, and what each weighs."""
