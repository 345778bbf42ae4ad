"""The chat in a terminal. `session.py` joins the other files."""
