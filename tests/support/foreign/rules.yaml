breakage: 0.2
length: 12
