"""What the client shows its user: plans, profiles and tables."""
