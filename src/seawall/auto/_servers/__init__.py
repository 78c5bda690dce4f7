"""One module for each framework or server. It marks out each request or task, and adds the middleware."""
