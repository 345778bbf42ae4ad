"""A module for each claim. `rows` trains and measures one seed, and `PANELS` says how to show the rows."""
