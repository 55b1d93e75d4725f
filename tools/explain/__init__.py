"""What would be delegated, what would not, and why."""
