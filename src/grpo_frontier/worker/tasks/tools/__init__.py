"""Tools and environments: loading them, calling them, and their text in a chat."""
