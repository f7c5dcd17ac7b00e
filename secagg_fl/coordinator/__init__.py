"""The round loop, and who takes part in it."""
