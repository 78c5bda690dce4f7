"""`seawall drill`: breaks a service's dependencies over real sockets, and measures what happens.

The modules at this level run the built-in drills, which compare two stacks: `with_seawall.py` and `with_tenacity.py`.
`scenarios.py` plans a trial. `runner.py` starts each stack's processes (`cluster.py`) in front of a backend that fails
on cue (`backend.py`), and sends the load (`load.py`). `measures.py` and `comparison.py` turn what was seen into
figures, which `terminal.py` and `page.py` show.

`service/` drills the user's own service instead. Both use Seawall only through its public API.
"""
