"""Collect the wheels that a common GPU image lacks, so that `make test-gpu` runs on it without a network.

The image has Python 3.12, torch 2.11 for CUDA 13.0, triton, accelerate, pandas, pyarrow and rich. Copy the checkout
there with its .gpu-bundle folder; `make test-gpu` unpacks that beside the image's packages and changes none of them.
"""

import argparse
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
LIMIT_MIB = 60
# What the image lacks, or has in a release that is too old. constraints.txt gives the versions.
PACKAGES = """
<<<<<<< HEAD
    antlr4-python3-runtime backports.zstd bitsandbytes chardet datasets dill httpcore2 httpx2 huggingface-hub hydra-core
    kernels multiprocess omegaconf peft tomlkit transformers trl truststore
    annotated-types pydantic pydantic-core typing-extensions typing-inspection
=======
    antlr4-python3-runtime accelerate backports.zstd bitsandbytes chardet datasets dill et-xmlfile httpcore2 httpx2
    huggingface-hub hydra-core hydra-submitit-launcher kernels multiprocess omegaconf openpyxl peft submitit tomlkit
    transformers trl truststore
>>>>>>> 9ef937a (Check more on a GPU, with the tiny runs in parallel)
""".split()  # noqa: SIM905
PLATFORMS = [f"--platform=manylinux_2_{minor}_x86_64" for minor in (28, 24, 17)] + ["--platform=manylinux2014_x86_64"]


def keep_one_cuda(wheel: Path, cuda: str) -> None:
    """bitsandbytes ships a library for every CUDA and ROCm release, which is most of its size."""
    other = re.compile(rf"libbitsandbytes_(?!cpu|cuda{cuda.replace('.', '')})")
    whole = wheel.rename(wheel.with_suffix(".whole"))
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            if not other.search(name):
                target.writestr(name, source.read(name))
    whole.unlink()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="the image's (%(default)s)")
    parser.add_argument("--cuda", default="13.0", help="that of the image's torch (%(default)s)")
    options, folder = parser.parse_args(), ROOT / ".gpu-bundle"
    shutil.rmtree(folder, ignore_errors=True)
    pip, common = [sys.executable, "-m", "pip"], ["--quiet", "--no-deps", f"--constraint={ROOT / 'constraints.txt'}"]
    source_only, *built = PACKAGES
    subprocess.run([*pip, "wheel", *common, f"--wheel-dir={folder}", source_only], check=True)
    target = ["--only-binary=:all:", f"--python-version={options.python}", *PLATFORMS]
    subprocess.run([*pip, "download", *common, *target, f"--dest={folder}", *built], check=True)
    keep_one_cuda(next(folder.glob("bitsandbytes-*.whl")), options.cuda)
    size = sum(wheel.stat().st_size for wheel in folder.iterdir()) / 2**20
    print(f"{folder} has {len(PACKAGES)} wheels, {size:.1f} MiB in all.")
    return int(size >= LIMIT_MIB)


if __name__ == "__main__":
    sys.exit(main())
