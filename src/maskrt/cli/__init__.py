"""The command line. Commands import their dependencies lazily, so that --help is fast."""

import logging
import signal
import sys
import warnings
from typing import Any

import click

from maskrt.cli.bench import bench
from maskrt.cli.build import build_command
from maskrt.cli.doctor import doctor_command
from maskrt.cli.eval import eval_command
from maskrt.cli.export import export_command
from maskrt.cli.fit import fit
from maskrt.cli.label import label_command
from maskrt.cli.segment import segment
from maskrt.cli.serve import serve_command
from maskrt.core.errors import MaskrtError


class _ErrorReportingGroup(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # for example with `| head`; click exits without a message
        except (MaskrtError, OSError) as error:
            raise click.ClickException(" ".join(str(error).splitlines())) from error


class _ProgressAwareHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(record.getMessage(), sys.stderr)  # above any progress bar


@click.group(
    cls=_ErrorReportingGroup,
    commands=[
        segment,
        label_command,
        export_command,
        fit,
        build_command,
        eval_command,
        bench,
        serve_command,
        doctor_command,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="maskrt", prog_name="maskrt")
def cli() -> None:
    """Instance segmentation for production, on ONNX and TensorRT."""
    log = logging.getLogger("maskrt")
    log.handlers = [_ProgressAwareHandler()]
    log.setLevel(logging.INFO)
    # maskrt has its own pixel limit.
    warnings.filterwarnings("ignore", message=".*decompression bomb.*")


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as for Ctrl-C
    cli()
