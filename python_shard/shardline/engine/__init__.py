"""Running steps: slots, sampling and the model."""
