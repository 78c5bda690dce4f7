"""Does one hung dependency, or one locked row, take down the healthy routes of a blocking server?

`cases.py` runs real servers on loopback, with the applications in `sites.py`. Seawall is given timeouts and no other
setting. Run them all with `python -m benchmarks.blocking`, or some with words from their names.
"""
