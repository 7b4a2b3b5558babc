"""Check the GPUs and kernels against plain PyTorch."""

import json
import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from dataclasses import asdict

from runner.check.validate import validate
from runner.cli.compose import single_run_config
from runner.cli.flags import add_overrides
from runner.core.console import logging_to, printable, quiet_libraries

USAGE = "doctor [KEY=VALUE]"
EXAMPLES = ("doctor model=llama3.1-8b",)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the overrides and --json."""
    add_overrides(parser)
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def run(options: Namespace) -> int:
    """Print each finding as it is made, and return 1 if a check has failed."""
    config = single_run_config(options.overrides)
    validate(config)  # before torch is imported

    findings = []
    # With --json, standard output holds nothing else.
    text_output = sys.stderr if options.json else sys.stdout
    with logging_to(), redirect_stdout(text_output):
        quiet_libraries()
        from runner.check.doctor import examine_machine

        for finding in examine_machine(config):
            findings.append(finding)
            print(printable(f"{finding.status:<8}{finding.name}: {finding.detail}"), flush=True)
        failed = [finding.name for finding in findings if finding.status == "failed"]
        if failed:
            print(
                f"\nFailed: {'; '.join(failed)}. A run warns, and does without a kernel or FlexAttention that fails; "
                "kernels.all=off and model.attention=sdpa skip them. Triton needs a C compiler and Python's headers."
            )

    if options.json:
        print(json.dumps([asdict(finding) for finding in findings]))
    if failed:
        return 1
    return 0
