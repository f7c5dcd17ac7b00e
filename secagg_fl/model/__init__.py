"""ModelConfig, a model as data, and a model's state as plain arrays."""
