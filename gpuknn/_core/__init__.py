"""What every subject builds on. Nothing here imports an engine or an estimator."""
