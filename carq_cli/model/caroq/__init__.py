"""The CAROQ decoder, and the query propagator built from its blocks."""
