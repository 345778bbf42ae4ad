"""Generation: sequences, the paged cache, the policies that fill each pass, and the runner that executes it."""
