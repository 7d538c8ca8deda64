"""Starting, watching and resuming one run."""
