"""The objects of each kind on the live host: all the reading and changing that `objects` only describes."""
