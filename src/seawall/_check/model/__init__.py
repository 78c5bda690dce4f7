"""Works out what a project's code does, as far as that can be seen without running it. The rules then judge that.

Start with `codebase.py`, whose `Codebase` is all that a rule may ask. It is built in three stages:

1. Names. `scopes.py` records what each name is bound to, and `resolver.py` follows a name to its possible values
   (`values.py`), across files.
2. Calls. `outbound.py` finds the calls that leave the process, from the table in `libraries.py`. `calls.py` and
   `summaries.py` find the functions that lead to them, and `entries.py` the routes and tasks where work comes in.
3. Protection. `timeouts.py`, `guards.py` and `failures.py` find each outbound call's timeout, breaker and error
   handling. Every kind of retry, declared or written by hand, is described by one `FoundRetry` (`retry.py`).

A few modules take the finished `Codebase`, and answer a question that several rules share: `deliveries.py` (which calls
change something elsewhere), `results.py` (who looks at a result), `transactions.py` and `polls.py`.
"""
