"""Table 1, regression and survival from secure sums. Each analysis holds both of its halves in one file."""
