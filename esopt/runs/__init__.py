"""A run's directory and history, and replaying them."""
