# Trains a small block diffusion model (BD3-LM). With `--model.block_size null`, it is an MDLM.
objective: block_diffusion
model: {block_size: 8}
epochs: 3
