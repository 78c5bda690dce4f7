"""The checker's rules. `RULES` lists them, in the order of the thirteen checks that they serve.

A rule is a function from the `Codebase` to verdicts, with an explanation and a bad and a good example (`contract.py`).
It gives one verdict for each place where it applies: a pass, a defect, or a request for review by a person. To add a
rule, write it with the `rule` decorator in a module here, and add it to `RULES`.
"""

from seawall._check.rules.blocking_call import blocking_call
from seawall._check.rules.breaker import breaker
from seawall._check.rules.compensation import compensation
from seawall._check.rules.consumers import dead_letter, idempotent_consumer
from seawall._check.rules.deadline import deadline
from seawall._check.rules.dual_write import dual_write
from seawall._check.rules.fire_and_forget import fire_and_forget
from seawall._check.rules.isolation import isolation, unbounded_queue
from seawall._check.rules.nested_retry import nested_retry
from seawall._check.rules.open_transaction import open_transaction
from seawall._check.rules.probe import probe
from seawall._check.rules.retry_classification import retry_classification
from seawall._check.rules.retry_safety import retry_safety
from seawall._check.rules.retry_shape import jitter, retry_budget, unbounded_retry
from seawall._check.rules.silent_fallback import silent_fallback
from seawall._check.rules.timeout import timeout

RULES = {
    rule.name: rule
    for rule in (
        timeout,
        deadline,
        retry_safety,
        jitter,
        unbounded_retry,
        retry_budget,
        retry_classification,
        nested_retry,
        breaker,
        isolation,
        unbounded_queue,
        blocking_call,
        open_transaction,
        silent_fallback,
        idempotent_consumer,
        dead_letter,
        dual_write,
        fire_and_forget,
        compensation,
        probe,
    )
}
