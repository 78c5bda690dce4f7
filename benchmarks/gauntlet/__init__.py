"""How many of users' requests succeed under realistic faults: `python -m benchmarks.gauntlet [WORD ...]`.

Each scenario sends random arrivals to a simulated dependency, in seeded virtual time, and breaks the dependency for a
while. Seawall is told one attempt's timeout and the user's deadline, and nothing else. Three plain attempts with
jitter run beside it.

`faults.py` is the dependency, `scenarios.py` the list with its targets, and `simulation.py` runs one of them.
"""
