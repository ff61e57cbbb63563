"""The one teardown, behind DEL, a failed ADD, a reclaiming ADD, GC and `cleanup`.

`observe` reads the machine into `facts`. `plan` turns those into `actions`, and is pure, as is `ownership`, which it
asks. `execute` acts. `liveness` finds a record's netns, and `unrecorded` what has no record.
"""
