"""What Seawall's HTTP clients and servers must agree on. It is apart from both, since neither imports the other.

`names.py` has the headers that they exchange. `margin.py` shortens a deadline that is passed on, so that the server
gives up before its client does.
"""
