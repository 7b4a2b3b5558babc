"""A run's settings: the schema, its composition and storage, and plugins. It never imports torch."""
