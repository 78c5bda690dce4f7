"""The static checker. It reads any Python project and never imports or runs it. Only its commands are public.

`reading` turns files into syntax trees and settings, `model` works out what the code calls and how, `rules` judges
that, and `reports` prints it. What is known of libraries is in `data/libraries.toml`.
"""


class CannotCheck(Exception):
    """The checker could not run. The message names the cause."""
