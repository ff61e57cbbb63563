"""The verbs of the specification: ADD, CHECK, DEL, GC and STATUS."""
