"""Time to success on the quickstart, for ES and GRPO, and the comparisons from which the defaults were chosen."""
