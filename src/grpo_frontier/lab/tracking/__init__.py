"""MLflow, TensorBoard and W&B as mirrors of the run folders, which are the record."""
