"""Grids and searches: which runs to make, making them, and what they show."""
