"""Putting back what the stock plugins wrote."""
