def slip(rng):
    return rng.random()
