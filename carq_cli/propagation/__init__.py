"""Mask propagation with SAM 2.1: one batched engine, which policies tell what to track."""
