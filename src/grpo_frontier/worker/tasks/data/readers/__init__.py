"""Rows from files and datasets, one at a time, each with its place for messages."""
