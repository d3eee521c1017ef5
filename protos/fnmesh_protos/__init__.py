"""What fnmesh's processes say to each other: messages, tensors, errors and the internal link."""
