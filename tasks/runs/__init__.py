"""Finding, starting, describing and verifying runs."""
