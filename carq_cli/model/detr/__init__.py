"""The default model family: DETR with mask heads, and its fine-tuned layers."""
