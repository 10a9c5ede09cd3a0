"""The channel between a trainer and its actors: Redis Streams, and servers that hold them."""
