"""What the result or error of an attempt means: a success, a failure worth retrying, or the caller's own mistake.

`classifier.py` gives each one a `Verdict`, from the user's rules, from HTTP (`responses.py`) and from the table of
other libraries' errors (`known_errors.py`). `library_retries.py` tells whether such a library has retried already.
`retry_info.py` attaches to the final error what the layers above need, so that they do not retry it again.
"""
