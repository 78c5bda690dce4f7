"""Runs commands in this process, the same way on every supported release of click."""

import contextlib
import inspect
import sys

from click import testing


class CliRunner(testing.CliRunner):
    """Captures standard error apart from standard output, as click does by itself from 8.2 on."""

    def __init__(self, **options):
        if "mix_stderr" in inspect.signature(testing.CliRunner).parameters:
            options["mix_stderr"] = False
        super().__init__(**options)

    @contextlib.contextmanager
    def isolation(self, *arguments, **options):
        with super().isolation(*arguments, **options) as streams:
            # click 8.1 reads standard error without flushing it.
            sys.stderr.reconfigure(write_through=True)
            yield streams

    def invoke(self, *arguments, **options):
        result = super().invoke(*arguments, **options)
        result.__class__ = _Result
        return result


class _Result(testing.Result):
    @property
    def output(self):
        return self.stdout + self.stderr
