"""The gate, which decides on fresh episodes whether a candidate beats the incumbent."""
