"""A throwaway host for tests and benchmarks. It shares no code with the product, so that it can judge it."""
