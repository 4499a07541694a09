"""Training one model to keep, and predicting with it."""
