"""Named, locked, resumable pieces of work, here or on Slurm."""
