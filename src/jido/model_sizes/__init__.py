"""The dimensions of a language model, from its GGUF header or its config.json."""
