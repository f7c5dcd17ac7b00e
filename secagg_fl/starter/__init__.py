"""A new member's folder and its starter files."""
