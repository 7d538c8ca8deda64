"""Samplers turn requests into completions."""
