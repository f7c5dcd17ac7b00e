"""A site: its policy, its stored state and its side of a round."""
