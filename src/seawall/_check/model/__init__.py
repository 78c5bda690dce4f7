"""What the code does, as far as it can be seen: names, calls that leave the process, retries, handlers."""
