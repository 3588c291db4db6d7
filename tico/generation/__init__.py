"""Text from a causal language model: exporting one with its cache and tokenizer, and running that file."""
