"""Write a model for transformers, vLLM or llama.cpp."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path

from runner.cli.flags import add_run_argument

USAGE = "export RUN OUT"
EXAMPLES = ("export RUN out/ --format gguf --quantize q4_k_m",)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the run, the folder to write, and the flags for the format and the upload."""
    add_run_argument(parser)
    add = parser.add_argument
    add("out", metavar="OUT", help="a new or empty folder")
    add(
        "--format",
        choices=("hf", "gguf", "adapter"),
        default="hf",
        help="hf (default) and gguf have the adapter merged",
    )
    add("--dtype", choices=("fp32", "bf16", "fp16"), help="default: the base model's own if that keeps the training")
    add("--quantize", metavar="TYPE", help="for gguf: one of llama-quantize's types, such as q4_k_m or q8_0")
    add("--llama-cpp", action="append", default=[], metavar="DIR", help="its checkout or installation; repeatable")
    add("--check", action=BooleanOptionalAction, help="compare the export's outputs with the trained model's (default)")
    add("--check-only", action="store_true", help="only check the GGUF that OUT is or holds")
    add("--push", metavar="REPO", help="upload it to this repository of the Hugging Face hub")
    add("--public", action="store_true", help="let the repository be public")


def run(options: Namespace) -> None:
    """Export the run's model."""
    from runner.publishing.export import export

    keys = ("format", "dtype", "quantize", "llama_cpp", "check", "check_only", "push", "public", "trust_code")
    export(Path(options.run), Path(options.out), **{key: getattr(options, key) for key in keys})
