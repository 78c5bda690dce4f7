"""The formats in which a result is printed."""
