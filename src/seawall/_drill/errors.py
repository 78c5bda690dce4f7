"""The error that ends any drill with exit status 2."""


class DrillError(Exception):
    """The drill could not be run to its end, so there is no result."""
