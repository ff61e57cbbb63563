"""A CNI plugin that delegates, reports one stable primary address and leaves nothing behind."""

__version__ = "0.4.0"
