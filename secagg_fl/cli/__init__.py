"""The secagg-fl command."""
