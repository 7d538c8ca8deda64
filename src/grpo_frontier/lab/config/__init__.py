"""From `conf/` and overrides to a `RunSpec`, and the files that it names."""
