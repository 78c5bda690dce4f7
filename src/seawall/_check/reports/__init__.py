"""The formats in which the checker prints its result.

`text.py` is the report for people, and `machine.py` has JSON, SARIF and GitHub's annotations. `explanations.py` prints
a rule's explanation and the standards. `notices.py` sends warnings and errors to standard error.
"""
