"""Says who is calling and what they may do, and logs their changes and refusals."""
