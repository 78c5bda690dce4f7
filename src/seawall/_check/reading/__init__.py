"""Reads a project's files for the checker. Nothing here judges them.

`settings.py` finds the project's root and its checker settings, and `files.py` chooses the files that are its running
code. `sources.py` parses each into a syntax tree, with `newer_syntax.py` for code that is newer than this Python.
`versions.py` finds the pinned version of each library.

`deployment.py` gathers what other files say of how the code is run: probes (`manifests.py`), a proxy's retries
(`meshes.py`) and start commands (`launches.py`).
"""
