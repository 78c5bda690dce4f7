"""Drills the user's own service: `seawall drill --get URL -- COMMAND`.

    load sender ---> the service ---> fault proxy ---> each real dependency
                         |                 ^
                         +-- "where do I connect?" (hooks)

`plan` says what to send. `process` starts the service with `hooks` inside it, which ask `control` about each new
connection and so lead it to the `proxy`. `runner` finds the dependencies and breaks each in turn. `scoring` turns what
was seen into figures, `findings` judges them, and `terminal` and `page` show the `report`.
"""
