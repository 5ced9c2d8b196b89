"""The loop that every method shares, and what it evaluates, counts and reports."""
