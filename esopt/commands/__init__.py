"""The commands besides `train` and `eval`."""
