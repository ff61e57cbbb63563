"""What the stock plugins put on the host, a file for each kind. `kinds` says what such a file provides."""
