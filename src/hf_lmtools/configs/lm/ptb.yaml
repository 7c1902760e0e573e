# Trains a causal model with tied embeddings and 5.7M parameters on word-level Penn Treebank. Two cores are enough.
tokenizer: word
vocab_size: 10004
document: file
model: {dropout: 0.1}
sequence_length: 64
epochs: 3
weight_decay: 0.5
