"""Speed, memory and learning measurements. docs/reference/benchmarks.md holds their results."""
