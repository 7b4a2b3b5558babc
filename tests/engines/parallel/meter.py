"""A plugin that counts what each process reads of a checkpoint."""

import os
from pathlib import Path

import safetensors

from runner import Plugin
from runner.runs import checkpoints


class CheckpointMeter(Plugin):
    """Leaves in the run folder the bytes of step-2 that this process loaded, or verified if that is more."""

    def setup(self, config):
        if config.hardware.world_size == 1:
            return
        counts, file = {"verified": 0, "loaded": 0}, Path(config.output_dir) / f"read-{os.environ['RANK']}"
        digest, opener = checkpoints.file_digest, safetensors.safe_open

        def count(kind, size):
            counts[kind] += size
            file.write_text(str(max(counts.values())))

        def verifying(path):
            count("verified", path.stat().st_size * (path.parent.name == "step-2"))
            return digest(path)

        class Slice:
            def __init__(self, inner):
                self.inner, self.get_shape, self.get_dtype = inner, inner.get_shape, inner.get_dtype

            def __getitem__(self, index):
                count("loaded", (tensor := self.inner[index]).nbytes)
                return tensor

        class Opened:
            def __init__(self, filename, framework):
                self.inner = opener(filename, framework)
                self.keys, self.metadata = self.inner.keys, self.inner.metadata

            def __enter__(self):
                return self

            def __exit__(self, *_):
                pass

            def get_slice(self, name):
                return Slice(self.inner.get_slice(name))

            def get_tensor(self, name):
                count("loaded", (tensor := self.inner.get_tensor(name)).nbytes)
                return tensor

        def opening(filename, framework, **options):
            return Opened(filename, framework) if "step-2" in str(filename) else opener(filename, framework, **options)

        checkpoints.file_digest, checkpoints.safe_open, safetensors.safe_open = verifying, opening, opening
