"""Plain data: its encoding, its decoding, and the types that configuration is made of."""
