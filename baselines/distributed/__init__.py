"""A run in several processes: `team` connects them, and each is a `learner`."""
