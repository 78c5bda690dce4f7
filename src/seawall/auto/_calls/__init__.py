"""What all the patched clients share: a dependency for each host, and the ways in which a call is held to its time."""
