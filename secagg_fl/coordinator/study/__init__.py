"""Runs a study: its keys, its fixed set of sites, and its analyses one after another."""
