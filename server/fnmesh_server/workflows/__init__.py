"""Work that takes many calls: loading a model, saving, restoring, draining, registering and explaining."""
