"""What runs and sweeps leave behind, and how their results compare."""
