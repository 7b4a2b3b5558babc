"""The sections of a run's config, as users write them."""
