"""Each step takes a job and a reference, and returns a reference. Each is safe to repeat."""
