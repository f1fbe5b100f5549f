"""Training: a recipe selects an objective, and one loop minimizes its loss."""
