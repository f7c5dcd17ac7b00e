"""A run's folder: its checkpoint, model and metrics."""
