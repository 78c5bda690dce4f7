"""One module for each client library. It names the host of a request, and gives our errors the client's own types."""
