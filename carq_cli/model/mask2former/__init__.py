"""The paper's model family: Mask2Former under the CAROQ decoder."""
