"""Liveness, readiness and start-up probes.

`probes.py` holds `Health`, which answers them. `checks.py` runs each check once however many probes ask, and
`lifecycle.py` makes a server unready from SIGTERM on, so that it drains.
"""
