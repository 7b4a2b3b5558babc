CASES = {
    "out-of-memory": ([], [], {"memory_gib": (24.1, 30, 24)}, {"memory_gib": (20, 24, 24)}),
    "tight-memory": ([], [], {"memory_gib": (20, 24.1, 24)}, {"memory_gib": (20, 24, 24)}),
}
