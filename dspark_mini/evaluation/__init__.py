"""Measuring drafters: accepted length, speed and exactness."""
