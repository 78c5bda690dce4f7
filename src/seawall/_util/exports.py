"""Makes an error print, and pickle, under the name that users import it by."""


def export_errors(module: str, *errors: type[BaseException]) -> None:
    """Without this, a traceback would name the private module in which each error is defined."""
    for error in errors:
        error.__module__ = module
