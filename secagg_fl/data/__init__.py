"""Named datasets and their readers."""
