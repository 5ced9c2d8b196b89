"""Time and memory of a generation, beside the reference procedure and plain inference."""
