"""The one teardown, behind DEL, a failed ADD, a reclaiming ADD, GC and `cleanup`.

`execute.tear_down` is the way in. It goes round three stages until every target has an outcome:

1. Observe. `observe` reads the machine into `facts`, and asks `liveness` for a record's netns.
2. Plan. `plan` turns the facts into `steps`, each with one of the `actions`. `verdict` says whether a target may go,
   `ownership` what each of its chains may touch, and `holders` who else has an address. `plan_rules` and `plan_calls`
   are two parts of the plan. All of these are pure.
3. Execute. `execute` performs the steps, and keeps the history from which the next round plans.

A target comes from a record, from a config (`configured`), or from marks that no record explains (`unrecorded`).
`batches` tears down many whose locks the caller doesn't hold, and `bare_calls` keeps it out of unwrapped plugins' way.
"""
