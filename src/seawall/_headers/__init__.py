"""What Seawall's HTTP clients and servers agree on: the names of headers, and the margin taken off a deadline."""
