"""The one teardown, behind DEL, a failed ADD, a reclaiming ADD, GC and `cleanup`.

`observe` reads the machine into `facts`. `plan` turns those into `actions`, and is pure, as is all that it asks:
`ownership`, `calls` and `liveness`. `execute` does the actions and decides nothing.
"""
