"""Dataset splits, clip sampling and the feature cache."""
