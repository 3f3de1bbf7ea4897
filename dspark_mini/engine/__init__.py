"""Decoding many requests at once."""
