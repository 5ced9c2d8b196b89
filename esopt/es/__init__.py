"""Evolution strategies: the algorithm. Start with `strategy`."""
