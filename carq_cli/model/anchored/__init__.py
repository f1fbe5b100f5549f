"""The `dinov2` family: the CAROQ decoder, with an anchor per query, over a frozen DINOv2."""
