# A small BD3-LM. `--model.block_size null` makes it MDLM.
objective: block_diffusion
model: {block_size: 8}
epochs: 3
