"""Chat messages and replies as text, with no tokenizer."""
