"""`python -m runner`: runs a verb, and turns its errors into a message and an exit status."""

import sys
from collections.abc import Sequence

from runner.cli.arguments import VERBS, read_arguments
from runner.cli.compose import with_config_file, with_quoted_paths
from runner.core.console import printable
from runner.core.errors import Refusal, RunFailed
from runner.core.redaction import without_credentials


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        verb, options = read_arguments(list(sys.argv[1:] if arguments is None else arguments))
        if "overrides" in options:
            options.overrides = with_quoted_paths(with_config_file(options.overrides))
        return VERBS[verb].run(options) or 0
    except (Refusal, RunFailed) as error:
        print(printable(without_credentials(f"Error: {error}")), file=sys.stderr)
        return 2 if isinstance(error, Refusal) else 1
    except KeyboardInterrupt:
        return 130
