"""Fault drills over real sockets, which use Seawall only through its public API: `seawall drill`."""
