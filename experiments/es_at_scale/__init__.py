"""Countdown and conciseness, from Evolution Strategies at Scale (arXiv 2509.24372)."""
