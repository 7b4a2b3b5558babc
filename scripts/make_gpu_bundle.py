"""Collect the wheels that a common GPU image lacks, so that `make test-gpu` runs on it without a network.

The image has Python 3.12, torch 2.11 for CUDA 13.0, triton, pandas, pyarrow and rich. Copy the checkout there with
its .gpu-bundle folder; `make test-gpu` unpacks that beside the image's packages and changes none of them.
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
SOURCE_PACKAGES = ["antlr4-python3-runtime"]  # published without a wheel
WHEEL_PACKAGES = """
    accelerate annotated-types backports.zstd bitsandbytes chardet cloudpickle datasets dill et-xmlfile httpcore2 httpx2
    huggingface-hub hydra-core hydra-submitit-launcher kernels multiprocess omegaconf openpyxl peft pydantic
    pydantic-core rapidfuzz submitit tomlkit transformers trl truststore typing-extensions typing-inspection
""".split()  # noqa: SIM905
PLATFORMS = ["manylinux_2_28_x86_64", "manylinux_2_24_x86_64", "manylinux_2_17_x86_64", "manylinux2014_x86_64"]


def keep_one_cuda(wheel: Path, cuda: str) -> None:
    """Drop from bitsandbytes' wheel the libraries for other CUDA and ROCm releases, which are most of its size."""
    unwanted = re.compile(rf"libbitsandbytes_(?!cpu|cuda{cuda.replace('.', '')})")
    original = wheel.rename(wheel.with_suffix(".original"))
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            if not unwanted.search(name):
                target.writestr(name, source.read(name))
    original.unlink()


def pip(command: str, *arguments: str) -> None:
    """Run a pip command for the named packages alone, in their tested versions."""
    options = ["--quiet", "--no-deps", f"--constraint={ROOT / 'constraints.txt'}"]
    subprocess.run([sys.executable, "-m", "pip", command, *options, *arguments], check=True)


def main() -> int:
    """Write .gpu-bundle afresh. Return 1 if it has grown past the limit."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="the image's (%(default)s)")
    parser.add_argument("--cuda", default="13.0", help="that of the image's torch (%(default)s)")
    options = parser.parse_args()

    folder = ROOT / ".gpu-bundle"
    shutil.rmtree(folder, ignore_errors=True)
    pip("wheel", f"--wheel-dir={folder}", *SOURCE_PACKAGES)
    target = ["--only-binary=:all:", f"--python-version={options.python}"]
    target += [f"--platform={platform}" for platform in PLATFORMS]
    pip("download", *target, f"--dest={folder}", *WHEEL_PACKAGES)
    keep_one_cuda(next(folder.glob("bitsandbytes-*.whl")), options.cuda)

    wheels = list(folder.iterdir())
    size_mib = sum(wheel.stat().st_size for wheel in wheels) / 2**20
    print(f"{folder} has {len(wheels)} wheels, {size_mib:.1f} MiB in all.")
    return int(size_mib >= LIMIT_MIB)


if __name__ == "__main__":
    sys.exit(main())
