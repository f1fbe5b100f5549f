"""Search by example: DINOv2 finds the objects that resemble an example, and SAM 2 tracks them."""
