"""A site's audit log, read back and put into words. Nothing here imports torch."""
