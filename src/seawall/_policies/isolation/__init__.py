"""Isolation: a route that hangs must not get the requests of other routes refused.

A blocking server has few workers, and a hung route soon holds them all. `workers.py` decides which requests may take
a worker, from what `history.py` remembers of recent endings. An async server has no such shortage, but a hung route
looks like overload to the load shedder. `hung_routes.py` finds those routes, so that they get a limit of their own.
"""
