import importlib
import sys

import click

from jaxmodels.evaluation.selection import require_harness


@click.command(context_settings={"ignore_unknown_options": True, "help_option_names": []})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def harness(arguments: tuple[str, ...]) -> None:
    """Run lm-evaluation-harness's own command line, in which --model jaxmodels then works."""
    require_harness("This command")
    from jaxmodels.data.sources.arrow import only_the_hub

    # The harness has no way to find a back end in another package.
    importlib.import_module("jaxmodels.api.harness")
    sys.argv = ["jaxmodels harness", *arguments]
    with only_the_hub():
        importlib.import_module("lm_eval.__main__").cli_evaluate()
