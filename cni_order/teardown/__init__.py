"""The one teardown, behind DEL, a failed ADD, a reclaiming ADD, GC and `cleanup`.

`observe` reads the machine into `facts`. `plan` turns those into `actions`, and is pure, as is all that it asks:
`liveness`, `ownership` (with `shares`, `kin` and `holders`) and `calls`. `execute` acts, and decides nothing.
"""
