"""k-means, its seeding, and the nearest centre."""
