"""The sender's half: reading the user's model and recording its forward. No site runs this."""
