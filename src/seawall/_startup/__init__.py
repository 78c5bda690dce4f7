"""Runs Seawall's code at the start of another Python program, for `seawall run` and `seawall drill`.

`launch` prepares the program's environment. In the program, `site/sitecustomize.py` loads each hook module and calls
its `install()`, which uses `import_hooks` to patch a library once the program imports it.

This package and the hook modules import only the standard library. They are loaded by file path, so the program's
environment need not have Seawall, and `seawall/__init__.py` does not run. That matters under gevent, which must patch
`ssl` and `threading` before other code uses them.
"""
