"""The one teardown: observe, plan, execute."""
