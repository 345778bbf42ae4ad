"""Every feature at two sizes, to find what is slow where no other benchmark looks."""
