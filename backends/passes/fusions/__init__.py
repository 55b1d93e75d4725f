"""Rules that find a written-out operator, and put the fused one in its place."""
