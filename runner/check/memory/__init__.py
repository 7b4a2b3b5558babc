"""Peak memory per process, estimated from the model's config alone."""
