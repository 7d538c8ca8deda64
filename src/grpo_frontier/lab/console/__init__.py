"""The terminal: text, progress and Ctrl-C."""
