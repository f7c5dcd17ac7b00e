"""Identities, TLS, websockets, message schemas and streams of tensors."""
