"""MLflow as a mirror of the run folders, which are the record."""
