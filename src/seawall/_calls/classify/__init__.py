"""What the result or error of an attempt means: a success, a failure worth retrying, or the caller's own mistake.

`classifier.py` gives each one a `Verdict`, from the user's rules and from what is known of HTTP and of the usual
clients. `retry_info.py` attaches to the final error what the layers above need, so that they do not retry it again.
"""
