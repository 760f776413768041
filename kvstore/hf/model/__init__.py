"""What is learnt about a model."""
