"""The server's speed, and its soak test."""
