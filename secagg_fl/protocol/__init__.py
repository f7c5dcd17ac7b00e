"""The secure sum and its number encoding. No sockets, clocks, files or torch."""
