"""Runs commands in this process, the same way on every supported release of click."""

import inspect

from click import testing


class CliRunner(testing.CliRunner):
    """Captures standard error apart from standard output, as click does by itself from 8.2 on."""

    def __init__(self, **options):
        if "mix_stderr" in inspect.signature(testing.CliRunner).parameters:
            options["mix_stderr"] = False
        super().__init__(**options)

    def invoke(self, *arguments, **options):
        result = super().invoke(*arguments, **options)
        result.__class__ = _Result
        return result


class _Result(testing.Result):
    @property
    def output(self):
        return self.stdout + self.stderr
