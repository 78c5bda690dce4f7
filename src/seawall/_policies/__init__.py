"""Seawall's decisions, as state machines: when to retry, refuse, queue or shed.

A policy does no I/O, never sleeps and takes no lock. Time and randomness are passed to it as arguments, so a test is a
series of plain calls. The layer above holds the lock, reads the clock and does the waiting that a policy asks for.
"""
