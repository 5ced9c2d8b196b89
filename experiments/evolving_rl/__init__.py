"""ALFWorld and Mind2Web, from Evolving-RL (arXiv 2605.10663)."""
