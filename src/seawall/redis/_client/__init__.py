"""redis-py's clients under a dependency.

`adapter.py` decides for the blocking and the async client alike. `commands.py` knows which commands may be sent twice,
and `connections.py` bounds each wait and records whether a command has left.
"""
