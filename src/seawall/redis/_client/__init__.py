"""redis-py's clients under a dependency.

`blocking.py` and `asynchronous.py` hold the two clients, and `client_setup.py` prepares each new one. Every command or
pipeline is one call, which `adapter.py` runs for both clients. `commands.py` knows which commands may be sent twice.
`connections.py` bounds each wait, and records in the attempt's `CommandState` whether the command has been sent.
"""
