"""Full-parameter fine-tuning of LLM agents by evolution strategies. docs/python.md describes this API."""
