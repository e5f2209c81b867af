"""What the activations say."""
