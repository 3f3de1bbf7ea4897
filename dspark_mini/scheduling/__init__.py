"""Deciding how much of each draft to verify."""
