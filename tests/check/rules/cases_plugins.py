TRAINER = "tests.support.sample_plugins.Trainer"

CASES = {
    "plugin-trainer": (["engine=trl", f"plugins=[{TRAINER},{TRAINER}]"], ["engine=trl", f"plugins=[{TRAINER}]"]),
    "plugin-needs-trl": ([f"plugins=[{TRAINER}]"], ["engine=trl", f"plugins=[{TRAINER}]"]),
}
