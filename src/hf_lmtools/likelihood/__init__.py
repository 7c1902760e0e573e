"""The likelihood of texts under causal, masked and diffusion models: exact where affordable, else bracketed."""
