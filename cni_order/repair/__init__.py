"""Comparing the host with the records of live attachments, and writing the difference. CHECK and commands share it."""
