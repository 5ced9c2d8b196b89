"""Hydra's config groups. They are installed as esopt_configs, so that they work from any directory."""
