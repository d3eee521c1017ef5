"""SavedModels and checkpoints: loading, serving, saving and restoring."""
