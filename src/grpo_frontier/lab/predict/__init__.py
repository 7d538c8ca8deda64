"""Asking for predictions, and finding the settings that would fit."""
