"""`jaxgpt report`."""

import argparse

from jaxgpt.errors import UserError
from jaxgpt.util.paths import expand_home, local_path
from jaxgpt.util.terminal import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "workdirs", nargs="+", metavar="DIR", help="a run's workdir, even while it runs; ancestors are added"
    )
    parser.add_argument("--output", metavar="FILE", help="the page to write (default: report.html in the first DIR)")


def run(args: argparse.Namespace) -> None:
    from jaxgpt.telemetry.report.family import with_ancestors
    from jaxgpt.telemetry.report.page import render
    from jaxgpt.telemetry.report.run import read_runs

    workdirs = [expand_home(workdir) for workdir in args.workdirs]
    output = workdirs[0] if args.output is None else local_path(args.output, "--output")
    if args.output is None or args.output.endswith("/") or output.is_dir():
        output /= "report.html"
    if output.is_file() and output.stat().st_size and output.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--output={output} would overwrite data with a page. Give a name that ends in .html.")
    runs = read_runs(workdirs)
    try:
        page = render(with_ancestors(runs))
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(f"A run's config.json is not as the run wrote it ({error!r}). Restore it.") from error
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(page, encoding="utf-8", errors="replace")
    show(str(output))
