"""The engine on vLLM. `engine` drives it, and `extension` changes the weights inside each of its workers."""
