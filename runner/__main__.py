import os
import sys

from runner.cli.main import main

# TRL would report each trainer and its hardware to the hub.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

sys.exit(main())
