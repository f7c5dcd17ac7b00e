"""Many sites on one machine, from one dataset."""
