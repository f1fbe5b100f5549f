"""SAM 2.1 (Ravi et al., 2024) for batches of square images of any size.

Parameters have the names that `transformers` gives them, and the tests compare the results with
that library's. Feature maps are [batch, rows, columns, channels].
"""
