"""Prints sentences in a terminal, wrapped to a width that is easy to read."""

from rich.console import Console
from rich.text import Text

WIDTH = 80


def say(console: Console, text: str | Text, style: str = "") -> None:
    lines = Text.assemble(text, style=style).wrap(console, min(WIDTH, console.width))
    for line in lines:
        line.rstrip()
        console.print(line)
