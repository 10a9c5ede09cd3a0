"""Speed, memory and learning measurements. docs/benchmarks.md holds their results."""
