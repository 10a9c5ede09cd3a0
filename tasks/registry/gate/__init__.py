"""The gate, which decides on fresh episodes whether a candidate beats the incumbent.

`gate_env.py` chooses the environment, `comparison.py` plays the episodes, `sequential_test.py`
tests them, and `verdict.py` explains the result.
"""
