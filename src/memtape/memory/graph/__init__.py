"""Graph convolutional memory, and the rules that make its edges."""
