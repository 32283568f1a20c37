"""One description of a language model, which sizes checkpoints, KV caches and model loading."""
