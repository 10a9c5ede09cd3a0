"""The five steps. Each takes a job and a reference, returns a reference, and is safe to repeat."""
