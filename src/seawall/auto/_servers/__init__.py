"""One module for each framework or server. It adds the middleware, and notes when each request or task runs."""
