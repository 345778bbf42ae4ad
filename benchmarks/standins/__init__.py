"""Models that cost what a released one costs, and ways to set how well they draft."""
