"""Several processes, for both engines: their group, sharding and state."""
