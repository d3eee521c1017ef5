"""What is done to variables outside functions: one at a time, in blocks, and all together."""
