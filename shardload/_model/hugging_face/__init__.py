"""How a Transformers model's files differ from its state dict."""
