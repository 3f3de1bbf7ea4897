"""Figures and widgets, drawn from records."""
