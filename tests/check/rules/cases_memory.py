CASES = {
    "out-of-memory": ([], [], {"memory_gib": (24.1, 30, 24)}, {"memory_gib": (20, 24, 24)}),
    "tight-memory": ([], [], {"memory_gib": (20, 24.1, 24)}, {"memory_gib": (20, 24, 24)}),
    "out-of-host-memory": ([], [], {"host_memory_gib": (64.1, 70, 64)}, {"host_memory_gib": (60, 64, 64)}),
    "tight-host-memory": ([], [], {"host_memory_gib": (60, 64.1, 64)}, {"host_memory_gib": (60, 64, 64)}),
}
