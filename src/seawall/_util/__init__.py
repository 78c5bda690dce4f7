"""Small tools that every layer uses: the clock, the event stream, waits, threads and checks of arguments.

Nothing here knows of a dependency, a request or a message, and nothing here imports the rest of Seawall.
"""
