"""RLlib's algorithms, on its current API stack."""
