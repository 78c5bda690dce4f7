"""Keeps some of a blocking server's workers for its healthy routes. The rules are in `_policies/isolation`.

A *pool* is the workers behind one queue: all of gunicorn's sync workers, or the threads of one process.
`discovery.py` finds the pool that a request runs in, with no settings. `pools.py` says who holds its workers, through
`shared_file.py` if they are processes. Each request has a `WorkerClaim`, from `claim.py`, which applies the rules.
"""
