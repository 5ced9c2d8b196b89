"""What a run will take in memory, disk and time, before its weights are loaded."""
