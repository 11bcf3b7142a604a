"""Plain data that crosses processes, and the pure functions that read it."""
