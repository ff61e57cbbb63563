"""Real runtimes on a throwaway node.

Each has `start(network)`, which gives a running `Workload`, and `stop(workload)`, which returns once the
runtime has made its last CNI call.
"""
