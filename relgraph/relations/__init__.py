"""Training, evaluating and using a relation model."""
